"""Tells from a program's files whether it can end a heap or arena, with no free for its blocks."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memtrace.binary import search
from memtrace.binary.elf import PF_X, ElfFile, per_file
from memtrace.binary.entry_points import JEMALLOC_PREFIXES

Test = Callable[[ElfFile], bool]

# The arena's number is filled in at run time, so only the end of the name is sure to be there.
_ARENA_END = rb"(?<!tcache)\.destroy\0|(?<!prof)(?<!peak)(?<!mutexes)\.reset\0"


class BulkFree(NamedTuple):
    name: str
    chosen_by: re.Pattern[str]  # the entry points that are told which heap to use
    needs: tuple[Test, ...]  # each in some file
    makes_default: Test  # after which every entry point may use that heap

    def is_possible(self, files: Sequence[ElfFile]) -> bool:
        return all(any(map(test, files)) for test in self.needs)


@per_file
def _destroys_heaps(elf: ElfFile) -> bool:
    name = "mi_heap_destroy"
    return elf.imports(name) or bool(elf.symbol(name) and "mimalloc" not in (elf.soname or ""))


@per_file
def _sets_default_heap(elf: ElfFile) -> bool:
    """A linked-in mimalloc has the function whether the program uses it or not."""
    names = "mi_heap_set_default", "mi_theap_set_default"
    return any(map(elf.imports, names)) or any(
        any(search.branches_to(elf, symbol.address, load.address, load.file_size))
        for symbol in filter(None, map(elf.symbol, names))
        for load in elf.loads
        if load.flags & PF_X
    )


@per_file
def _names_control(elf: ElfFile, pattern: bytes) -> bool:
    """Whether the file may pass such a name to jemalloc's mallctl."""
    functions = [
        prefix + name for prefix in JEMALLOC_PREFIXES for name in ("mallctl", "mallctlnametomib")
    ]
    return any(elf.imports(name) or elf.symbol(name) for name in functions) and any(
        re.search(pattern, text) for text in search.constants(elf)
    )


BULK_FREES = {
    "mimalloc": BulkFree(
        "mi_heap_destroy", re.compile("mi_t?heap_.*"), (_destroys_heaps,), _sets_default_heap
    ),
    # jemalloc ends only the arenas that the program has made.
    "jemalloc": BulkFree(
        "resetting or destroying an arena",
        re.compile(".*[mr]allocx"),
        (
            lambda elf: _names_control(elf, rb"arenas\.(create|extend)"),
            lambda elf: _names_control(elf, _ARENA_END),
        ),
        lambda elf: _names_control(elf, rb"thread\.arena\0"),
    ),
}
