"""A BPF ring buffer, read through its mapping."""

import mmap
import struct
import time
from collections.abc import Iterator

import numpy as np

from memtrace.analysis.events import EVENT, Events
from memtrace.capture.probes import kernel
from memtrace.process.x86_64 import PAGE

_BUSY, _DISCARDED = 1 << 31, 1 << 30
_HEADER = struct.Struct("I4x")
_EVENT_RECORD = np.dtype([("length", "u4"), ("page", "u4"), ("event", EVENT)])
_WRITER_WAIT = 0.00005  # for a writer that was preempted in mid-record


class Ring:
    def __init__(self, size: int) -> None:
        self.size = size
        self.descriptor = kernel.create_map(kernel.MapType.RING, 0, 0, size)
        self._consumer = memoryview(mmap.mmap(self.descriptor, PAGE)).cast("Q")
        # The data is mapped twice over, so no record wraps round.
        pages = mmap.mmap(self.descriptor, PAGE + 2 * size, prot=mmap.PROT_READ, offset=PAGE)
        self._producer = memoryview(pages)[:8].cast("Q")
        self._data = memoryview(pages)[PAGE:]

    @property
    def end(self) -> int:
        return self._producer[0]

    def is_fuller_than(self, share: float) -> bool:
        return self.end - self._consumer[0] > share * self.size

    def records(self) -> Iterator[memoryview]:
        """All that has been begun by now. A record is valid until the next is asked for."""
        end = self.end
        while (position := self._consumer[0]) < end:
            start = position % self.size + _HEADER.size
            (length,) = _HEADER.unpack_from(self._data, start - _HEADER.size)
            if length & _BUSY:
                time.sleep(_WRITER_WAIT)
                continue
            if not length & _DISCARDED:
                yield self._data[start : start + length]
            self._consumer[0] = position + _HEADER.size + (length % _DISCARDED + 7) // 8 * 8

    def events(self, end: int) -> Events:
        """A copy of the events up to position `end`, from a ring that holds nothing else."""
        position = self._consumer[0]
        count = (end - position) // _EVENT_RECORD.itemsize
        records = np.frombuffer(self._data, _EVENT_RECORD, count, position % self.size)
        while (records["length"] & _BUSY).any():
            time.sleep(_WRITER_WAIT)
        events = records["event"].copy()
        self._consumer[0] = end
        return events
