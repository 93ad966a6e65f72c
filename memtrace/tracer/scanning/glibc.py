"""Finds glibc's own memory. Its arenas point at chunk headers, which lie in the tail of the block
before, and its heaps hold stale pointers."""

from collections.abc import Iterator

import numpy as np

from memtrace.capture.image import Image
from memtrace.process.mappings import Mapping
from memtrace.process.x86_64 import PAGE
from memtrace.tracer.scanning.roots import places_of

_HEAP_ALIGNMENT = 64 << 20
_ARENA_BYTES = 2144  # of struct malloc_state, through the end of its bins
_EMPTY_BINS_TO_RECOGNISE = 8
_MOST_HEAPS_IN_A_MAPPING = 4096

Range = tuple[int, int]


def arenas_and_heaps(image: Image, mappings: list[Mapping]) -> tuple[list[Range], list[Range]]:
    """A heap holds chunks and nothing else."""
    arenas = [arena for mapping in mappings for arena in _main_arena(image, mapping)]
    shares_the_break = any(
        module.elf.imports(name) for module in image.modules for name in ("sbrk", "brk")
    )
    heaps = [each[:2] for each in mappings if each.path == "[heap]" and not shares_the_break]
    for mapping in mappings:
        for start, end, arena in _thread_heaps(image, mapping):
            heaps.append((start, end))
            arenas += [(arena, arena + _ARENA_BYTES)] * (start < arena < end)
    return arenas, heaps


def _main_arena(image: Image, mapping: Mapping) -> Iterator[Range]:
    """It has no public symbol, but ends in empty bins: two pointers to 16 bytes before each."""
    module = image.modules.find(mapping.start)
    if not (module and mapping.inode and mapping.permissions.startswith("rw")):
        return
    if module.elf.symbol("__libc_malloc") and module.elf.symbol("malloc_trim"):
        words = image.memory.resident_words(mapping.start, mapping.end)
        before = places_of(mapping.start, words)[:-1] - np.uint64(16)
        bins = np.flatnonzero((words[:-1] == before) & (words[1:] == before))
        if len(bins) >= _EMPTY_BINS_TO_RECOGNISE:
            end = mapping.start + 8 * (int(bins[-1]) + 2)
            yield end - _ARENA_BYTES, end


def _thread_heaps(image: Image, mapping: Mapping) -> Iterator[tuple[int, int, int]]:
    """Each starts with its arena's address, the heap before it, and two sizes."""
    if mapping.permissions != "rw-p" or mapping.inode:
        return
    first = -(-mapping.start // _HEAP_ALIGNMENT) * _HEAP_ALIGNMENT
    for start in range(first, mapping.end, _HEAP_ALIGNMENT)[:_MOST_HEAPS_IN_A_MAPPING]:
        arena, _, size, writable = image.memory.resident_words(start, start + PAGE)[:4].tolist()
        fits = 0 < size <= writable <= min(mapping.end - start, _HEAP_ALIGNMENT)
        if fits and writable % PAGE == 0 and arena % _HEAP_ALIGNMENT in (32, 48):
            yield start, start + writable, arena
