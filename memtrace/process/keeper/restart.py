"""Hides ptrace stops from system calls that would fail with EINTR after one."""

import errno
import time
from typing import NamedTuple

from memtrace.process import procfs, ptrace
from memtrace.process.x86_64 import Syscall

# The kernel restarts such a call, unless a signal handler runs: then it gives EINTR, as it should.
_ERESTARTNOHAND = 514


class _Wait(NamedTuple):
    since: float
    sleeps: int


class Restarter:
    """One per thread."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._wait: _Wait | None = None

    def restart_interrupted_call(self) -> None:
        registers = ptrace.registers(self._thread)
        if registers.rax != -errno.EINTR or registers.orig_rax in (Syscall.NONE, Syscall.CLOSE):
            return
        is_epoll = registers.orig_rax in (Syscall.EPOLL_WAIT, Syscall.EPOLL_PWAIT)
        timed_out = is_epoll and self._is_overdue(registers.r10 & 0xFFFFFFFF)
        registers.rax = 0 if timed_out else -_ERESTARTNOHAND
        ptrace.set_registers(self._thread, registers)

    def _is_overdue(self, timeout_ms: int) -> bool:
        """A restart begins the timeout anew, so regular stops would put it off for ever."""
        if timeout_ms >= 1 << 31:
            return False
        now = time.monotonic()
        sleeps = int(procfs.status(self._thread).get("voluntary_ctxt_switches", 0))
        # In the same call, the thread has slept twice since: in epoll and in this stop.
        same_call = self._wait is not None and sleeps - self._wait.sleeps <= 2
        since = self._wait.since if self._wait and same_call else now
        overdue = now - since >= timeout_ms / 1000
        self._wait = None if overdue else _Wait(since, sleeps)
        return overdue
