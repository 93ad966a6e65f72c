"""The keeper: a small process that owns ptrace and serves the stops of traced threads.

It does nothing else, so a busy, suspended or dead memtrace never stalls a target.
"""
