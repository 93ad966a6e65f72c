"""What can still be learned of an allocator in a file that has lost its symbol table."""

from memtrace.binary import search
from memtrace.binary.elf import ElfFile, per_file

# Messages that each allocator has in every build.
_MARKS = {
    "jemalloc": b"<jemalloc>: ",
    "tcmalloc": b"tcmalloc.max_total_thread_cache_bytes",
    "mimalloc": b"mimalloc: warning: ",
}


def is_stripped(elf: ElfFile) -> bool:
    return not len(elf.static_symbols)


@per_file
def built_in_allocator(elf: ElfFile) -> str | None:
    """The known allocator whose messages the file holds."""
    if elf.needed and not elf.imports("madvise"):
        return None
    for text in search.constants(elf):
        for name, mark in _MARKS.items():
            if mark in text:
                return name
    return None


@per_file
def borrow_symbols(elf: ElfFile) -> None:
    """Gives `elf` the symbol table of its debug file, if that is on this machine."""
    from memtrace.binary.debug_files import DebugFiles

    # The program is held meanwhile, so no server is asked.
    elf.static_symbols = DebugFiles((), servers=False).find(elf).static_symbols
