"""memtrace: a heap checker for unmodified Linux programs."""
