"""The two builds of guard/gate/, and the names by which their mappings are recognised."""

import zlib
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from memtrace.binary.elf import ElfFile
from memtrace.errors import MemtraceError
from memtrace.process.mappings import Mapping

GATE_NAME, STUBS_NAME, RING_NAME = "memtrace-gate", "memtrace-stubs", "memtrace-gate-ring"


class GateProgram(NamedTuple):
    name: str  # tells builds apart, since a gate that is left in a process is used again
    file: bytes
    symbols: dict[str, tuple[int, int]]  # offset and size

    def offset(self, symbol: str) -> int:
        return self.symbols[symbol][0]

    def size(self, symbol: str) -> int:
        return self.symbols[symbol][1]

    def code(self, symbol: str) -> bytes:
        offset, size = self.symbols[symbol]
        return self.file[offset : offset + size]


_STUBS = ("malloc", "calloc", "realloc", "free", "always", "record")
_SYMBOLS = [
    *("gate_enter", "gate_allocated", "gate_freed", "gate_threads", "gate_filter"),
    *("gate_state", "gate_wiped_end", "gate_ring"),
    *("gate_sample_bytes", "gate_seed", "gate_overflows", "gate_settings"),
    *("remote", "remote_call", *(f"stub_{name}" for name in _STUBS)),
]


@cache
def load_program(kind: Literal["sampler", "recorder"]) -> GateProgram:
    path = Path(__file__).parents[2] / "native" / f"gate-{kind}.elf"
    try:
        elf, file = ElfFile.open(path), path.read_bytes()
    except OSError as error:
        raise MemtraceError(f"cannot read {path}: {error.strerror}; reinstall memtrace") from None
    found = filter(None, map(elf.symbol, _SYMBOLS))
    symbols = {symbol.name: (symbol.address, symbol.size) for symbol in found}
    return GateProgram(f"{GATE_NAME}-{zlib.crc32(file):08x}", file, symbols)


def named(mappings: list[Mapping], name: str) -> list[Mapping]:
    path = f"/memfd:{name} (deleted)"
    return [mapping for mapping in mappings if mapping.path == path and not mapping.offset]
