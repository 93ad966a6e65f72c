"""Scans a running process without pausing it for longer than the user allows."""

import time
from collections.abc import Callable
from contextlib import suppress

from memtrace.capture.source import Source
from memtrace.process.keeper.client import Keeper
from memtrace.tracer.scanning.scan import Scan, Scanner
from memtrace.tracer.traced import Traced

_ATTEMPTS = 3
_SHARE_OF_PAUSE_USED = 0.85  # the rest is for getting the threads going again
_RUNNING_SCANS = 3
_DRAIN_EVERY_BYTES = 8 << 20


class RunningScanner:
    def __init__(
        self, keeper: Keeper, source: Source, drain: Callable[[], object], max_pause: float
    ) -> None:
        self._keeper, self._source, self._drain = keeper, source, drain
        self._pause = max_pause * _SHARE_OF_PAUSE_USED
        self._unread = 0

    def scan(self, traced: Traced) -> Scan | None:
        """None if the process would not stop, or ended meanwhile."""
        with suppress(ProcessLookupError):
            return self._scan_in_a_pause(traced) or self._scan_while_running(traced)
        return None

    def _scan_in_a_pause(self, traced: Traced) -> Scan | None:
        if not Scanner.may_fit(traced.image.pid, self._pause):
            return None
        for attempts_left in reversed(range(_ATTEMPTS)):
            self._drain()
            deadline = time.monotonic() + self._pause
            try:
                scanner = self._stop(traced)
                # Pointers that a realloc is moving make a scan less sharp, so try for a calm one.
                if scanner is None or (traced.ledger.heap.resizes_in_flight and attempts_left):
                    continue
                found = scanner.search_until(deadline)
            finally:
                held_throughout = self._keeper.resume(traced.image.pid)
            if found is None or not held_throughout:
                return None
            return scanner.judge(found)
        return None

    def _scan_while_running(self, traced: Traced) -> Scan | None:
        """A pointer may move from memory not yet read to memory already read, but not each time."""
        latest = None
        for _ in range(_RUNNING_SCANS):
            try:
                scanner = self._stop(traced)
            finally:
                self._keeper.resume(traced.image.pid)
            if scanner is None:
                return None
            earlier, latest = latest, scanner.judge_running(self._drain_now_and_then)
            if earlier:
                latest.reach.keep_lost_only_if_among(earlier.reach.blocks[earlier.reach.lost])
            if not latest.reach.lost.any():
                break
        return latest

    def _stop(self, traced: Traced) -> Scanner | None:
        states = self._keeper.pause(traced.image.pid, self._pause)
        if not states:
            return None
        self._drain()
        self._source.before_scan(traced.image)
        return Scanner(traced.image, traced.ledger, states, self._source.sees_every_block, False)

    def _drain_now_and_then(self, size: int) -> None:
        self._unread += size
        if size == 0 or self._unread >= _DRAIN_EVERY_BYTES:
            self._unread = 0
            self._drain()
