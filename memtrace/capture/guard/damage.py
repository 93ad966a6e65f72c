"""Checks redzones and freed blocks from outside, where the guard cannot: at an attach, or after a
crash. It judges as guard/damage.c does."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.faults import Fault
from memtrace.capture.guard.heap import FREED, HUGE_CLASS, Blocks, GuardHeap, Span, State
from memtrace.process.x86_64 import PAGE
from memtrace.report.model import Kind

_LARGEST_SLOT_READ_WHOLE = 2048
_LARGEST_ZONE = 2 << 20


class _Damage(NamedTuple):
    """Offsets of the first and last changed bytes from the block's start."""

    before: list[int]
    inside: list[int]
    after: list[int]
    runs_in: bool  # it reaches the outer edge of that redzone
    runs_out: bool
    from_end: bool  # it begins right behind the block, as an overflow does


def find_damage(heap: GuardHeap, state: State) -> Iterator[Fault]:
    """Damage that the guard has not reported."""
    if max(state.redzone_before, state.redzone_after) > _LARGEST_ZONE:
        return
    spans = sorted(heap.spans(state.spans, state.huge_spans), key=lambda span: span.base)
    found = [damaged for span in spans for damaged in _damaged_blocks(heap, state, span)]
    damages = [None, *(damage for _, _, damage in found), None]
    for (start, record, damage), below, above in zip(found, damages, damages[2:], strict=False):
        freed_by = int(record["thread"]) if record["state"] == FREED else 0
        for kind, offset in () if record["reported"] else _own_errors(damage, below, above):
            yield Fault(
                kind=kind,
                allocated=heap.site(state, int(record["allocated"])),
                freed=heap.site(state, freed_by),
                address=start + offset,
                block_size=int(record["place"]) >> 20,
                offset=offset,
                access="write",
                time=time.monotonic_ns(),
            )


def _damaged_blocks(
    heap: GuardHeap, state: State, span: Span
) -> Iterator[tuple[int, np.void, _Damage]]:
    blocks = heap.blocks(span)
    suspects = _suspects(heap, state, span, blocks)
    looks = {index: _look(heap, state, span, blocks, index) for index in suspects}
    damaged = {index: damage for index, damage in looks.items() if any(damage)}
    # The process may have reused a slot since its record was read.
    unchanged = set(heap.blocks(span).records.tolist() if damaged else ())
    for index, damage in damaged.items():
        if blocks.records[index].item() in unchanged:
            yield int(blocks.starts[index]), blocks.records[index], damage


def _own_errors(
    damage: _Damage, below: _Damage | None, above: _Damage | None
) -> Iterator[tuple[Kind, int]]:
    """Leaves out what a long write from a neighbour explains."""
    if damage.runs_in and below and below.runs_out and below.from_end:
        return
    if damage.inside:
        yield "use-after-free", damage.inside[0]
        return
    if damage.before:
        yield "underflow", damage.before[-1]
    from_above = above and above.runs_in and damage.runs_out and not damage.from_end
    if damage.after and not from_above:
        yield "overflow", damage.after[0]


def _suspects(heap: GuardHeap, state: State, span: Span, blocks: Blocks) -> list[int]:
    if span.slot_bytes > _LARGEST_SLOT_READ_WHOLE or not len(blocks.slots):
        return list(range(len(blocks.slots)))
    size = span.slot_bytes * (int(blocks.slots[-1]) + 1)
    data = np.frombuffer(heap.image.memory.read(span.base, size).ljust(size), np.uint8)
    starts = (blocks.starts - span.base).astype(np.intp)
    ends = starts + blocks.sizes.astype(np.intp)
    padded = ends + 15 & -16

    def changes(byte: int, first: NDArray[np.intp], last: NDArray[np.intp]) -> NDArray[np.bool_]:
        places = np.flatnonzero(data != byte & 255)
        return np.not_equal(np.searchsorted(places, first), np.searchsorted(places, last))

    zones = changes(
        state.redzone_byte,
        np.array([starts - state.redzone_before, ends]),
        np.array([starts, padded + state.redzone_after]),
    ).any(axis=0)
    freed = blocks.records["state"] == FREED
    filled = changes(state.fill_freed_byte, starts, padded) if state.fill_freed else False
    return np.flatnonzero(np.where(freed, filled, zones)).tolist()


def _look(heap: GuardHeap, state: State, span: Span, blocks: Blocks, index: int) -> _Damage:
    start, size = int(blocks.starts[index]), int(blocks.sizes[index])
    freed = blocks.records["state"][index] == FREED
    if freed and (span.fenced or span.size_class == HUGE_CLASS or not state.fill_freed):
        return _Damage([], [], [], False, False, False)

    def changes(first: int, last: int, byte: int) -> list[int]:
        data = heap.image.memory.read(start + first, min(last - first, _LARGEST_ZONE))
        places = np.flatnonzero(np.frombuffer(data, np.uint8) != byte & 255) + first
        return [*places[:1].tolist(), *places[-1:].tolist()]

    padded = size + 15 & -16
    front, rear = -state.redzone_before, padded + state.redzone_after
    if span.fenced:
        slot = span.base + int(blocks.slots[index]) * span.slot_bytes
        front = max(front, slot + PAGE - start)
        rear = (start + (rear if state.fence_below else size or 1) + PAGE - 1 & -PAGE) - start
    before = changes(front, 0, state.redzone_byte)
    inside = changes(0, padded, state.fill_freed_byte) if freed else []
    end = padded if freed else size
    after = changes(end, rear, state.redzone_byte)
    return _Damage(
        before, inside, after, front in before[:1], rear - 1 in after[-1:], end in after[:1]
    )
