"""`--fds`: which descriptors a process has left open, and who opened them."""
