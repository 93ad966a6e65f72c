"""The gate: code that ptrace places in a running process, and the two sources built on it."""
