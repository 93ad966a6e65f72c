"""Which blocks a program can still reach, as Valgrind and LeakSanitizer judge it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.graph import PointerGraph

Blocks = NDArray[np.void]  # of table.BLOCK, in address order
Ranges = NDArray[np.uint64]  # rows of (start, end)

# Origins of roots that have no place in memory. Real places are multiples of 8.
PINNED = 1
REGISTER = 2

_ARRAY_COOKIE = 8


def register_origin(thread: int) -> int:
    return thread << 3 | REGISTER


def as_ranges(pairs: Iterable[tuple[int, int]]) -> Ranges:
    return np.array(list(pairs), np.uint64).reshape(-1, 2)


def extents(blocks: Blocks) -> Ranges:
    return np.column_stack([blocks["address"], blocks["address"] + blocks["size"]])


def merged(ranges: Ranges) -> Ranges:
    """The same addresses, in sorted ranges that do not overlap."""
    if not len(ranges):
        return ranges
    ranges = ranges[np.argsort(ranges[:, 0])]
    reach = np.maximum.accumulate(ranges[:, 1])
    opens = np.concatenate([[True], ranges[1:, 0] > reach[:-1]])
    return np.column_stack([ranges[opens, 0], reach[np.roll(opens, -1)]])


def lie_in(addresses: NDArray[np.uint64], ranges: Ranges) -> NDArray[np.bool_]:
    """The ranges are sorted and apart."""
    return (np.searchsorted(ranges.ravel(), addresses, side="right") & 1).astype(np.bool_)


def pointer_graph(blocks: Blocks, dead: Ranges) -> PointerGraph:
    """`dead` is memory whose words count only where they lie in a live block."""
    starts, sizes = blocks["address"], blocks["size"]
    # An empty block is held by its address, and `new T[0]` by the address after its cookie.
    ends = starts + sizes + ((sizes == 0) | (sizes == _ARRAY_COOKIE))
    ends[:-1] = np.minimum(ends[:-1], starts[1:])
    dead = merged(dead)
    return PointerGraph(starts, ends, dead[:, 0], dead[:, 1])


@dataclass
class Reachability:
    """The arrays run parallel to `blocks`; PointerGraph.mark explains them."""

    blocks: Blocks
    roots: NDArray[np.uint64]
    parents: NDArray[np.int32]
    leaders: NDArray[np.int32]
    probable: bool = False  # the process was running during the scan

    @property
    def lost(self) -> NDArray[np.bool_]:
        return self.leaders >= 0

    def keep_lost_only_if_among(self, others: Blocks) -> None:
        """Acquit the blocks that are not the very same in `others`."""
        self.leaders[~are_among(self.blocks, others)] = -1
        lost = np.flatnonzero(self.lost)
        orphans = lost[self.leaders[self.leaders[lost]] < 0]
        self.leaders[orphans] = -1

    def tops(self, blocks: NDArray[np.intp]) -> NDArray[np.int32]:
        """For each reachable block, the one that a root holds it through."""
        tops = np.where(
            self.parents < 0, np.arange(len(self.parents), dtype=np.int32), self.parents
        )
        while not np.array_equal(tops, higher := tops[tops]):
            tops = higher
        return tops[blocks]

    def chain(self, block: int, most: int) -> tuple[int, list[int]]:
        """The root that holds a reachable block, and the first `most` blocks on the way."""
        way = []
        while self.parents[block] != block:
            block = int(self.parents[block])
            way.append(block)
        return int(self.roots[block]), way[::-1][:most]


def are_among(blocks: Blocks, others: Blocks) -> NDArray[np.bool_]:
    if not len(others):
        return np.zeros(len(blocks), np.bool_)
    nearest = others[np.searchsorted(others["address"], blocks["address"]).clip(0, len(others) - 1)]
    same: NDArray[np.bool_] = nearest["address"] == blocks["address"]
    same &= nearest["time"] == blocks["time"]
    return same
