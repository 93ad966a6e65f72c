"""Searches a process's memory for pointers to its blocks."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.events import Family
from memtrace.analysis.graph import PointerGraph, candidates, zones_of
from memtrace.analysis.ledger import Ledger
from memtrace.analysis.reachability import (
    PINNED,
    Blocks,
    Ranges,
    Reachability,
    are_among,
    as_ranges,
    extents,
    lie_in,
    merged,
    pointer_graph,
    register_origin,
)
from memtrace.capture.image import Image
from memtrace.process import procfs
from memtrace.process.keeper.messages import ThreadState
from memtrace.process.mappings import Mapping, read_mappings
from memtrace.process.memory import Words
from memtrace.tracer.scanning import glibc, roots
from memtrace.tracer.scanning.slack import with_slack
from memtrace.tracer.scanning.trimming import trimmed
from memtrace.tracer.sites import pinned_among

Candidates = NDArray[np.uint64]

_BYTES_READ_PER_SECOND = 4e9  # at best: a pause that turns out too short is given up
_LARGEST_EXTENT_KEPT_BY_ALLOCATOR = 128 * 1024  # a larger one may have gone back to the kernel
_LEAVE_FREE_LIST_LINKS = ("tcmalloc", "mimalloc")


@dataclass
class Scan:
    reach: Reachability
    mappings: list[Mapping]
    stacks: list[tuple[int, int, int]]  # start, end and thread


class Scanner:
    """One look at a process. Make it while the threads are stopped and the events drained.

    Its methods raise ProcessLookupError if the process goes away.
    """

    def __init__(
        self, image: Image, ledger: Ledger, states: list[ThreadState], exact: bool, exiting: bool
    ) -> None:
        """`exact`: the table has had every allocation and free since it began, not a sample."""
        self._image, self._ledger, self._exact = image, ledger, exact
        self._mappings = read_mappings(image.pid, states[0].thread)
        if not self._mappings:
            raise ProcessLookupError
        self._threads = [
            roots.ThreadRoots(image, state, exiting and state is states[0]) for state in states
        ]
        self._held_by_kernel = np.array(procfs.epoll_data(states[0].thread), np.uint64)
        arenas, heaps = glibc.arenas_and_heaps(image, self._mappings)
        self._records = [*image.private_ranges, *arenas]
        self._dead_frames = list(roots.dead_frames(image, self._mappings, self._threads))
        self._heaps = as_ranges([*heaps, *image.heap_ranges] if exact else ())

    @staticmethod
    def may_fit(thread: int, seconds: float) -> bool:
        size = 1024 * procfs.kilobytes(thread, "RssAnon", "RssShmem", "VmSwap")
        return size / _BYTES_READ_PER_SECOND < seconds

    def _search(
        self, places: list[Mapping], meanwhile: Callable[[int], None] | None = None
    ) -> Iterator[Candidates]:
        """`meanwhile` is called often, with the number of bytes just read."""
        zones = zones_of(mapping[:2] for mapping in self._mappings)
        made_code = as_ranges(
            each[:2] for each in self._mappings if "x" in each.permissions and not each.inode
        )
        for address, words in self._image.memory.data(places):
            if len(made_code) and lie_in(np.array([address], np.uint64), made_code)[0]:
                yield _unaligned_candidates(address, words, zones)
            else:
                yield candidates(address, words, zones)
            if meanwhile:
                meanwhile(words.nbytes)

    def search_until(self, deadline: float) -> list[Candidates] | None:
        found = []
        for batch in self._search(self._mappings):
            found.append(batch)
            if time.monotonic() > deadline:
                return None
        return found

    def judge(self, found: Iterable[Candidates]) -> Scan:
        """The table must still be as it was when the threads were stopped."""
        return self._judge(self._live_blocks(), found)

    def judge_stopped(self, meanwhile: Callable[[int], None]) -> Scan:
        """Read the memory of a process that stays stopped."""
        blocks, places = self._live_blocks(), self._mappings
        if self._image.heap_ranges and self._exact and self._ledger.heap.whole:
            # The guard's ring, records and quarantine are large.
            unused = as_ranges(self._image.private_ranges + self._image.heap_ranges)
            places = trimmed(places, unused, blocks)
        return self._judge(blocks, self._search(places, meanwhile))

    def _live_blocks(self) -> Blocks:
        blocks = self._ledger.live_blocks()
        has_pools = Family.POOL in self._ledger.layers
        return self._without_destroyed_pools(blocks) if has_pools else blocks

    def _judge(self, blocks: Blocks, found: Iterable[Candidates]) -> Scan:
        dead = np.concatenate(
            [as_ranges(self._records + self._dead_frames), self._free_space(blocks)]
        )
        graph = pointer_graph(with_slack(self._image, blocks), dead)
        if any(allocator.name in _LEAVE_FREE_LIST_LINKS for allocator in self._image.allocators):
            graph.expect_free_list_links(np.ascontiguousarray(blocks["time"]))
        for batch in found if len(blocks) else ():
            graph.link(batch)
        return self._mark(blocks, graph)

    def judge_running(self, meanwhile: Callable[[int], None]) -> Scan:
        """Read the memory while the process runs; `meanwhile` must keep the table up to date."""
        blocks = self._ledger.live_blocks()
        graph = pointer_graph(with_slack(self._image, blocks), as_ranges(self._records))
        for batch in self._search(self._mappings, meanwhile):
            graph.link(batch)
        meanwhile(0)
        # The memory of a block that has gone may belong to a newer one, which is a root.
        gone = ~are_among(blocks, self._ledger.live_blocks())
        graph.add_roots(np.ascontiguousarray(blocks["address"][gone]), PINNED)
        scan = self._mark(blocks, graph)
        scan.reach.probable = True
        return scan

    def _mark(self, blocks: Blocks, graph: PointerGraph) -> Scan:
        for thread in self._threads:
            graph.add_roots(thread.values, register_origin(thread.thread))
        graph.add_roots(self._held_by_kernel, PINNED)
        counts = np.bincount(blocks["site"])
        is_pinned_site = np.zeros(len(counts), bool)
        is_pinned_site[pinned_among(self._image, np.flatnonzero(counts).tolist())] = True
        pinned = is_pinned_site[blocks["site"]]
        graph.add_roots(np.ascontiguousarray(blocks["address"][pinned]), PINNED)
        stacks = roots.stack_mappings(self._mappings, self._threads)
        return Scan(
            Reachability(blocks, *graph.mark()),
            self._mappings,
            [(mapping.start, mapping.end, thread.thread) for mapping, thread in stacks],
        )

    def _free_space(self, blocks: Blocks) -> Ranges:
        """Memory where pointers are stale for certain."""
        heap = self._ledger.heap
        # A realloc in flight has its block's pointers in memory that counts as free.
        if not self._exact or any(table.resizes_in_flight for table in self._ledger.tables):
            return as_ranges(())
        freed = np.concatenate([table.freed_blocks() for table in self._ledger.tables])
        small = extents(freed[freed["size"] < _LARGEST_EXTENT_KEPT_BY_ALLOCATOR])
        # Even a small extent may have been unmapped with its neighbours, and mapped for other use.
        mappings = as_ranges(mapping[:2] for mapping in self._mappings)
        live = np.searchsorted(blocks["address"], mappings)
        still_a_heap = merged(np.concatenate([mappings[live[:, 0] < live[:, 1]], self._heaps]))
        small = small[lie_in(small[:, 0], still_a_heap)]
        if not heap.whole or Family.POOL in self._ledger.layers:
            return small
        heaps = self._heaps.copy()
        if self._image.loader is None and len(heaps):
            # A static program has its thread-local storage before the first chunk.
            seen = np.concatenate([blocks["address"], freed["address"], heaps[0, 1:]])
            heaps[0, 0] = seen[seen >= heaps[0, 0]].min()
        return np.concatenate([small[~lie_in(small[:, 0], merged(heaps))], heaps])

    def _without_destroyed_pools(self, blocks: Blocks) -> Blocks:
        """Freeing a pool's memory as a whole frees its blocks."""
        outer = extents(self._ledger.heap.live_blocks())
        starts = blocks["address"]
        freed = merged(np.concatenate([extents(self._ledger.heap.freed_blocks()), self._heaps]))
        pooled = are_among(blocks, self._ledger.layers[Family.POOL].live_blocks())
        mapped = lie_in(starts, as_ranges(mapping[:2] for mapping in self._mappings))
        return blocks[~pooled | lie_in(starts, outer) | (mapped & ~lie_in(starts, freed))]


def _unaligned_candidates(address: int, words: Words, zones: NDArray[np.uint8]) -> Candidates:
    """Code that a JIT has made holds pointers as operands, at any byte."""
    shifted = (np.roll(words.view(np.uint8), -shift).view(np.uint64) for shift in range(8))
    found = np.concatenate([candidates(address, each, zones) for each in shifted])
    return found.take(np.argsort(found[:, 0]), axis=0)
