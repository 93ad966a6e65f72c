"""The file that the guards of one run share: the twin of guard/uninit.h."""

import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from memtrace.analysis.bisect_sites import Plan
from memtrace.process.user import User

_FILL_PERIOD, _TILE_BYTES = 31, 8192
_MOST_CHOICES, _INDEX_SLOTS, _LOG_WORDS = 1 << 18, 1 << 20, 1 << 22
MOST_SITES = _MOST_CHOICES - 1

_RESULTS = struct.Struct("2Q")
_HEAD = struct.Struct(f"{_RESULTS.size}x2Q8x2Q{_TILE_BYTES}s")
_CHOICE = struct.Struct("3Q")
_ENTRY = struct.Struct("2I2Q")
_LOG_AT = _HEAD.size + _MOST_CHOICES * _CHOICE.size + _INDEX_SLOTS * 4
_TOTALS = struct.Struct("5Q")
_SITE = struct.Struct("16x2Q2I")
_MODULE_SHIFT = 40


class Kind(IntEnum):
    START = 1
    EXEC = 2
    EXEC_FAILED = 3
    REMARK = 4
    EXIT = 5
    MODULE = 6
    SITE = 7


class Totals(NamedTuple):
    allocations: int
    frees: int
    live: int
    peak: int
    errors: int


class SiteEntry(NamedTuple):
    smallest: int
    largest: int
    function: int  # the guard's number for it
    cut: bool
    frames: list[tuple[int, int]]  # a module's place in the log, and an address in the module


class Entry(NamedTuple):
    place: int
    kind: int
    pid: int
    first: int
    payload: bytes

    @property
    def path(self) -> bytes:
        return self.payload.partition(b"\0")[0]

    @property
    def totals(self) -> Totals:
        return Totals(*_TOTALS.unpack_from(self.payload.ljust(_TOTALS.size, b"\0")))

    @property
    def site(self) -> SiteEntry:
        smallest, largest, function, cut = _SITE.unpack_from(self.payload.ljust(_SITE.size, b"\0"))
        words = memoryview(self.payload[_SITE.size :]).cast("Q")
        frames = [divmod(word, 1 << _MODULE_SHIFT) for word in words]
        return SiteEntry(smallest, largest, function, bool(cut), frames)


class Log(NamedTuple):
    entries: list[Entry]
    is_whole: bool
    fell_short: bool  # part of a large block was left unfilled


class Board:
    def __init__(self, path: Path, plan: Plan, user: User) -> None:
        """Every run gets a new file under the same name, so that its environment is the same."""
        path.unlink(missing_ok=True)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        if user.is_other:
            os.fchown(self._descriptor, user.uid, user.gid)
        os.ftruncate(self._descriptor, _LOG_AT + _LOG_WORDS * 8)
        assert _FILL_PERIOD % len(plan.fill) == 0
        sites, otherwise = plan.sites or {}, plan.otherwise
        tile = plan.fill * (_TILE_BYTES // len(plan.fill) + 1)
        head = _HEAD.pack(plan.sites is not None, len(sites), otherwise.start, otherwise.stop, tile)
        choices = (_CHOICE.pack(key, sites[key].start, sites[key].stop) for key in sorted(sites))
        with os.fdopen(self._descriptor, "wb", closefd=False) as file:
            file.write(head + b"".join(choices))

    def read(self) -> Log:
        """The program could write anything here, or truncate the file, so it is not mapped."""
        results = os.pread(self._descriptor, _RESULTS.size, 0).ljust(_RESULTS.size, b"\xff")
        used, fell_short = _RESULTS.unpack(results)
        data = os.pread(self._descriptor, min(1 + used, _LOG_WORDS) * 8, _LOG_AT)
        entries = list(_entries(data))
        words = sum(_ENTRY.size + len(entry.payload) for entry in entries) // 8
        return Log(entries, words == used, bool(fell_short))

    def close(self) -> None:
        os.close(self._descriptor)


def _entries(data: bytes) -> Iterator[Entry]:
    at = 8
    while at + _ENTRY.size <= len(data):
        words, kind, pid, first = _ENTRY.unpack_from(data, at)
        if not _ENTRY.size <= words * 8 <= len(data) - at:
            return
        yield Entry(at // 8, kind, pid, first, data[at + _ENTRY.size : at + words * 8])
        at += words * 8
