"""`memtrace uninit`: runs a command under several fills of new blocks, and compares the runs."""
