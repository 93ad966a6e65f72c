"""Names, files and lines for code addresses."""

from collections.abc import Sequence

import pycxxfilt

from memtrace.binary.elf import ElfFile
from memtrace.report.model import Frame


class Symbolizer:
    def __init__(self, debug_roots: Sequence[str] = ()) -> None:
        self._debug_roots = debug_roots

    def frames(self, elf: ElfFile, addresses: Sequence[int]) -> list[tuple[Frame, ...]]:
        found = []
        for address in addresses:
            symbol = elf.symbol_at(address)
            name = symbol and (pycxxfilt.demangle(symbol.name) or symbol.name)
            found.append((Frame(name, None, None, elf.path, address),))
        return found
