"""Finds the code in which glibc empties a thread's cache as the thread exits.

It calls free on blocks that the program has freed already, and on the cache, which malloc never
returned. Taken at face value, those are a double free and an invalid free.
"""

import struct

from memtrace.binary.elf import ElfFile, per_file
from memtrace.binary.frame_tables import entry_at

_FUNCTIONS = ("__malloc_arena_thread_freeres", "tcache_thread_shutdown")
_REACH = 1 << 15  # more than all of malloc.c's code
_CALL = 0xE8


@per_file
def thread_cache_release(elf: ElfFile) -> tuple[range, ...]:
    named = [range(s.address, s.address + s.size) for s in map(elf.symbol, _FUNCTIONS) if s]
    free = elf.dynamic_symbols.defined("free")
    if named or not free:
        return tuple(named)
    # The rest of the shared library calls free through the PLT, so that it can be replaced.
    start = free.address - _REACH if elf.is_code(free.address - _REACH) else free.address
    code, callers = elf.read(start, 2 * _REACH), set()
    at = -1
    while (at := code.find(_CALL, at + 1, -4)) >= 0:
        if start + at + 5 + struct.unpack_from("<i", code, at + 1)[0] == free.address:
            entry = entry_at(elf, start + at)
            if entry and not elf.dynamic_symbols.at(entry.start):
                callers.add(range(entry.start, entry.end))
    return tuple(callers)
