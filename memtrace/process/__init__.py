"""Running processes: launch, ptrace, mappings and memory."""
