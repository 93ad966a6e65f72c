"""The graph of pointers between blocks, built in one pass over memory in address order.

Cython compiles this module with the types in graph.pxd.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_ZONE_BITS = 31
_LOWEST_ADDRESS = 4096  # small numbers share their zone with a program that is not relocated
_ADDRESS_BITS = (1 << 47) - 1  # programs keep tags in the rest
_NONE = -1

Array = Any  # a typed view of a numpy array


def zones_of(ranges: Any) -> NDArray[np.uint8]:
    """Which zones of the address space the ranges touch. Most text, read as a pointer, misses."""
    zones = np.zeros((_ADDRESS_BITS >> _ZONE_BITS) + 1, np.uint8)
    for start, end in ranges:
        zones[start >> _ZONE_BITS : (end >> _ZONE_BITS) + 1] = 1
    return zones


def candidates(address: int, words: Array, zones: Array) -> NDArray[np.uint64]:
    """The (place, value) of each word that points into a zone. Quick, for use in a pause."""
    pairs = np.empty((len(words), 2), np.uint64)
    found: Array = pairs
    count = 0
    for index in range(len(words)):
        value = words[index] & _ADDRESS_BITS
        if value >= _LOWEST_ADDRESS and zones[value >> _ZONE_BITS]:
            found[count, 0] = address + 8 * index
            found[count, 1] = value
            count += 1
    return pairs[:count].copy()


class PointerGraph:
    def __init__(self, starts: Array, ends: Array, dead_starts: Array, dead_ends: Array) -> None:
        """Blocks and dead ranges, each sorted and apart. Words in neither are roots."""
        # A last, empty range at the top saves the loops a test.
        top = np.array([2**64 - 1], np.uint64)
        self._starts: Array = np.concatenate([starts, top])
        self._ends: Array = np.concatenate([ends, top])
        self._dead_starts: Array = np.concatenate([dead_starts, top])
        self._dead_ends: Array = np.concatenate([dead_ends, top])
        self._count = len(starts)
        self._lowest = starts[0] if len(starts) else 0
        self._span = ends[len(ends) - 1] - starts[0] if len(starts) else 0
        self._root_of: Array = np.zeros(self._count, np.uint64)
        self._edge_ends: Array = np.zeros(self._count + 1, np.int64)
        self._edges: Array = np.empty(0, np.int32)
        self._births: Array = np.empty(0, np.uint64)
        self._edge_count = self._source = self._dead = 0

    def expect_free_list_links(self, births: Array) -> None:
        """Some allocators leave, in a block's first word, a link to the one they hand out next.

        It may also be the program's own pointer, so it still keeps a block reachable. But it does
        not make one leak hang from another.
        """
        self._births = births

    def link(self, found: Array) -> None:
        """Take candidates whose places all lie above those taken so far."""
        if self._edge_count + len(found) > len(self._edges):
            grown = np.empty(2 * (self._edge_count + len(found)), np.int32)
            grown[: self._edge_count] = np.asarray(self._edges)[: self._edge_count]
            self._edges = grown
        near = 0
        for index in range(len(found)):
            place = found[index, 0]
            while self._ends[self._source] <= place:
                self._source += 1
            while self._dead_ends[self._dead] <= place:
                self._dead += 1
            inside = self._starts[self._source] <= place
            if not inside and self._dead_starts[self._dead] <= place:
                continue
            target = self._block_at(found[index, 1], self._source if inside else near)
            if target == _NONE:
                continue
            near = target
            if inside:
                is_weak = len(self._births) and place == self._starts[self._source]
                is_weak = is_weak and self._births[target] > self._births[self._source]
                self._edges[self._edge_count] = ~target if is_weak else target
                self._edge_count += 1
                self._edge_ends[self._source + 1] = self._edge_count
            elif self._root_of[target] == 0:
                self._root_of[target] = place

    def add_roots(self, values: Array, origin: int) -> None:
        """Pointers that are not in memory; `origin` stands for their place."""
        for index in range(len(values)):
            target = self._block_at(values[index] & _ADDRESS_BITS, 0)
            if target != _NONE and self._root_of[target] == 0:
                self._root_of[target] = origin

    def mark(self) -> tuple[NDArray[np.uint64], NDArray[np.int32], NDArray[np.int32]]:
        """For each block: the place of a root that points at it, or 0; the block that it was
        reached through (itself from a root), or -1 if lost; and the direct leak that a lost block
        hangs from (itself if it is one), or -1.
        """
        self._edge_ends = np.maximum.accumulate(self._edge_ends)
        parents: Array = np.full(self._count, _NONE, np.int32)
        leaders: Array = np.full(self._count, _NONE, np.int32)
        queue: Array = np.empty(self._count, np.int32)
        count = 0
        for block in range(self._count):
            if self._root_of[block]:
                parents[block] = queue[count] = block
                count += 1
        self._reach(parents, queue, count)
        self._group(parents, leaders, queue)
        return np.asarray(self._root_of), np.asarray(parents), np.asarray(leaders)

    def _block_at(self, value: int, near: int) -> int:
        if value - self._lowest >= self._span:
            return _NONE
        # Pointers mostly stay close to home, where the search is short and hits the cache.
        low, count = max(0, near - 8), 16
        if low + count > self._count or not self._starts[low] <= value < self._starts[low + count]:
            low, count = 0, self._count
        while count > 1:
            half = count >> 1
            low += half if self._starts[low + half] <= value else 0
            count -= half
        return low if value < self._ends[low] else _NONE

    def _reach(self, parents: Array, queue: Array, count: int) -> None:
        """Breadth first, so that each chain from a root is a shortest one."""
        next_up = 0
        while next_up < count:
            block = queue[next_up]
            next_up += 1
            for edge in range(self._edge_ends[block], self._edge_ends[block + 1]):
                target = max(self._edges[edge], ~self._edges[edge])
                if parents[target] == _NONE:
                    parents[target] = block
                    queue[count] = target
                    count += 1

    def _group(self, parents: Array, leaders: Array, queue: Array) -> None:
        """Each lost block that no earlier one reaches leads all that it reaches, leaders too."""
        for block in range(self._count):
            if parents[block] != _NONE or leaders[block] != _NONE:
                continue
            leaders[block] = queue[0] = block
            count = 1
            while count:
                count -= 1
                member = queue[count]
                for edge in range(self._edge_ends[member], self._edge_ends[member + 1]):
                    target = self._edges[edge]
                    if target < 0 or parents[target] != _NONE:
                        continue
                    if leaders[target] == _NONE:
                        queue[count] = target
                        count += 1
                        leaders[target] = block
                    elif leaders[target] == target:
                        leaders[target] = block
        # A leader is only ever taken over by a later block, so going backwards settles each chain.
        for block in range(self._count - 1, -1, -1):
            if leaders[block] > block:
                leaders[block] = leaders[leaders[block]]
        for block in range(self._count):
            if leaders[block] != _NONE:
                leaders[block] = leaders[leaders[block]]
