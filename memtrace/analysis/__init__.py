"""Verdicts from events and memory. Nothing here makes a system call."""
