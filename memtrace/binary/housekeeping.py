"""Finds the code in which an allocator passes its own records to its public free.

Taken at face value, those calls are double and invalid frees.
"""

from memtrace.binary import search
from memtrace.binary.elf import ElfFile, per_file
from memtrace.binary.frame_tables import entry_at

_FUNCTIONS = ("__malloc_arena_thread_freeres", "tcache_thread_shutdown")
_REACH = 1 << 15  # more than all of malloc.c's code


@per_file
def internal_code(elf: ElfFile, allocator: str) -> tuple[range, ...]:
    if allocator == "mimalloc":
        return _all_of_mimalloc(elf)
    return _thread_cache_release(elf) if allocator == "glibc" else ()


def _all_of_mimalloc(elf: ElfFile) -> tuple[range, ...]:
    """Version 3 frees its heaps and thread-local tables, which it got through no entry point."""
    if "mimalloc" in (elf.soname or ""):
        return tuple(range(load.address, load.address + load.file_size) for load in elf.loads)
    symbols = (s for prefix in ("mi_", "_mi_") for s in elf.static_symbols.starting_with(prefix))
    return tuple(range(symbol.address, symbol.address + symbol.size) for symbol in symbols)


def _thread_cache_release(elf: ElfFile) -> tuple[range, ...]:
    """As a thread exits, glibc frees its cache, and the blocks in it a second time."""
    named = [range(s.address, s.address + s.size) for s in map(elf.symbol, _FUNCTIONS) if s]
    free = elf.dynamic_symbols.defined("free")
    if named or not free:
        return tuple(named)
    # The rest of the shared library calls free through the PLT, so that it can be replaced.
    start = free.address - _REACH if elf.is_code(free.address - _REACH) else free.address
    calls = search.branches_to(elf, free.address, start, 2 * _REACH, [search.CALL])
    callers = filter(None, (entry_at(elf, call) for call in calls))
    return tuple({range(f.start, f.end) for f in callers if not elf.dynamic_symbols.at(f.start)})
