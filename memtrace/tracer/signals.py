"""Signals sent to memtrace itself, taken between steps so that none lands in mid-change."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from memtrace.process.keeper.messages import SI_KERNEL

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def reached_program_too(received: signal.struct_siginfo) -> bool:
    """The terminal signals the whole job, except that a hang-up goes to one process."""
    return received.si_code == SI_KERNEL and received.si_signo != signal.SIGHUP


class Pending:
    def __init__(self, numbers: Iterable[int]) -> None:
        self._numbers = set(numbers)

    def take(self) -> list[signal.struct_siginfo]:
        return list(iter(lambda: signal.sigtimedwait(self._numbers, 0), None))


@contextmanager
def deferred(numbers: Iterable[int]) -> Iterator[Pending]:
    """Enter it before any thread is started, and after the keeper is: both inherit the mask."""
    wanted = list(numbers)
    pending = Pending(wanted)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    try:
        yield pending
    finally:
        pending.take()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
