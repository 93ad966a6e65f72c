"""Reads the guard's heap from outside the process: the twin of guard/heap.h.

The process may be running, and may have overwritten any of this.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.capture.guard.protocol import FAULT, GuardFault, entry_name
from memtrace.capture.image import Image

LIVE, CHANGING, FREED = 1, 2, 3
HUGE_CLASS = 122

# `serial` and `thread` are those of a live block; a freed one has its `freed` stack in `thread`.
RECORD = np.dtype(
    {
        "names": ["place", "allocated", "state", "family", "reported", "seal", "serial", "thread"],
        "formats": ["u8", "u4", "u1", "u1", "u1", "u1", "u8", "u4"],
        "itemsize": 32,
    }
)

_VERSION = 0x316472617567
_SPAN = struct.Struct("4Q8xIB?2x2Q64x")
_STACK = struct.Struct("20xHB?")
_RANGES_AT = 48 + 17 * 8 + 4096
_MOST_RANGES = _MOST_FAULTS = 1024
_MOST_SLOTS, _MOST_FRAMES = 4096, 256


class State(NamedTuple):
    version: int
    spans: int
    huge_spans: int
    stack_words: int
    range_count: int
    fault_count: int
    redzone_before: int
    redzone_after: int
    redzone_byte: int
    fill_freed: int
    fill_freed_byte: int
    fence: int
    fence_below: int


class Span(NamedTuple):
    address: int
    next: int
    base: int
    slot_bytes: int
    slots: int
    size_class: int
    fenced: bool
    mapping: int
    mapping_bytes: int


class Blocks(NamedTuple):
    """The slots of a span that hold a live or a freed block."""

    slots: NDArray[np.intp]
    records: NDArray[np.void]
    starts: NDArray[np.uint64]
    sizes: NDArray[np.uint64]
    changing: bool  # a call is at work on another of its slots


class GuardHeap:
    def __init__(self, image: Image, address: int) -> None:
        self.image = image
        self._address = address
        self._sites: dict[int, int] = {}

    def state(self) -> State | None:
        """None if the process is gone, or its guard has not started or is of another version."""
        size = 8 * len(State._fields)
        data = self.image.memory.read(self._address, size).ljust(size, b"\0")
        state = State(*memoryview(data).cast("Q"))
        return state if state.version == _VERSION else None

    def mark_ranges(self, state: State) -> None:
        """Tells the scan which memory is the guard's."""
        private: list[tuple[int, int]] = []
        heap: list[tuple[int, int]] = []
        for start, end, _, is_heap in self._rows(struct.Struct("4Q"), 0, state.range_count):
            if start < end < 1 << 47:
                (heap if is_heap else private).append((start, end))
        for span in self.spans(state.huge_spans):
            if 0 < span.mapping_bytes < (1 << 47) - span.mapping:
                heap.append((span.mapping, span.mapping + span.mapping_bytes))
        self.image.private_ranges, self.image.heap_ranges = private, heap

    def faults(self, state: State) -> list[GuardFault]:
        return list(map(GuardFault._make, self._rows(FAULT, 32 * _MOST_RANGES, state.fault_count)))

    def _rows(self, row: struct.Struct, offset: int, count: int) -> Iterator[tuple[int, ...]]:
        address = self._address + _RANGES_AT + offset
        data = self.image.memory.read(address, row.size * min(count, _MOST_FAULTS))
        return row.iter_unpack(data[: len(data) - len(data) % row.size])

    def spans(self, *lists: int) -> Iterator[Span]:
        seen = set()
        for address in lists:
            while address and address not in seen:
                seen.add(address)
                data = self.image.memory.read(address, _SPAN.size).ljust(_SPAN.size, b"\0")
                span = Span(*_SPAN.unpack(data))
                if span.address != address or (span.base | span.slot_bytes) >> 47:
                    break
                yield span
                address = span.next

    def blocks(self, span: Span) -> Blocks:
        first = span.address + _SPAN.size
        data = self.image.memory.read(first, RECORD.itemsize * min(span.slots, _MOST_SLOTS))
        records = np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)
        slots = np.arange(len(records), dtype=np.uint64)
        total = records["place"] + records["allocated"] * np.uint64(3) + records["family"]
        seals = (total + first + slots * RECORD.itemsize) * 0x9E3779B97F4A7C15 >> 56
        sizes, offsets = records["place"] >> 20, (records["place"] & 0xFFFFF) * 16
        valid = (records["seal"] == seals) & (offsets + sizes <= span.slot_bytes)
        kept = np.flatnonzero(valid & (records["state"] | 2 == FREED))
        starts = span.base + slots * span.slot_bytes + offsets
        changing = bool((records["state"] == CHANGING).any())
        return Blocks(kept, records[kept], starts[kept], sizes[kept], changing)

    def site(self, state: State, stack: int) -> int:
        if stack not in self._sites:
            size = _STACK.size + 8 * _MOST_FRAMES
            data = self.image.memory.read(state.stack_words + 8 * stack, size).ljust(size, b"\0")
            depth, tag, cut = _STACK.unpack_from(data)
            frames = memoryview(data)[_STACK.size :].cast("Q")[:depth]
            self._sites[stack] = self.image.site(frames, cut or not depth, entry_name(tag))
        return self._sites[stack]
