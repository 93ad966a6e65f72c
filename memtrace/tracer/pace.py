"""When to drain a source, and when to tell the user that it slows the program."""

import time
from collections.abc import Callable

from memtrace.capture.source import Source
from memtrace.process import procfs

_LARGE_DRAIN = 20_000  # events; after as many, more are surely waiting
_BUSY_EVENTS_PER_SECOND = 100_000
_MANY_PROCESSES = 6
_WARM_UP = 0.05
_LONGEST_SETTLING = 0.5


class Pace:
    def __init__(self, source: Source, say: Callable[[str], None]) -> None:
        self._source, self._say = source, say
        self._last_count = self._processes = 0
        self._since, self._count = time.monotonic(), 0
        self._has_hinted = False

    @property
    def wait(self) -> float:
        if self._last_count >= _LARGE_DRAIN:
            return 0
        return self._source.drain_when_busy if self._last_count else self._source.drain_when_idle

    def note_process(self) -> None:
        self._processes += 1
        if self._processes == _MANY_PROCESSES and self._source.hint_when_forking:
            self._say(self._source.hint_when_forking)

    def note_drain(self, count: int) -> None:
        self._last_count = count
        self._count += count
        if (elapsed := time.monotonic() - self._since) < 1:
            return
        rate, hint = self._count / elapsed, self._source.hint_when_busy
        self._since, self._count = time.monotonic(), 0
        if hint and rate > _BUSY_EVENTS_PER_SECOND and not self._has_hinted:
            self._has_hinted = True
            self._say(f"probing {rate:,.0f} calls a second slows the program badly; {hint}")


def settle(pid: int, discard_events: Callable[[], int]) -> None:
    """Wait until no call that began unseen can still return a block.

    The stack walk learns its rules meanwhile, so that the stacks that count are whole.
    """
    start = time.monotonic()
    in_flight = procfs.calls_in_flight(pid)
    while (elapsed := time.monotonic() - start) < _LONGEST_SETTLING:
        settled = next(in_flight, "settled")
        quiet = not discard_events()
        if settled and (quiet or elapsed > _WARM_UP):
            return
        time.sleep(0.002)
