"""Searches a file's bytes for what its symbols do not tell."""

from collections.abc import Iterator, Sequence

import numpy as np

from memtrace.binary.elf import ElfFile

CALL, JUMP = 0xE8, 0xE9

_CHUNK, _OVERLAP, _LARGEST_SEARCH = 1 << 20, 64, 1 << 28


def constants(elf: ElfFile) -> Iterator[bytes]:
    """The read-only data, in pieces that overlap by more than a short string."""
    if section := elf.section(".rodata"):
        for _, piece in _pieces(elf, section.address, section.size):
            yield piece


def branches_to(
    elf: ElfFile, target: int, start: int, size: int, opcodes: Sequence[int] = (CALL, JUMP)
) -> Iterator[int]:
    """The addresses of the direct branches to `target`, perhaps with repeats."""
    for address, piece in _pieces(elf, start, size):
        code = np.frombuffer(piece, np.uint8)
        places = np.flatnonzero(np.isin(code[:-4], opcodes))
        distances = code[places[:, None] + np.arange(1, 5)].view("<i4").ravel()
        for place in places[places + 5 + distances == target - address].tolist():
            yield address + place


def _pieces(elf: ElfFile, start: int, size: int) -> Iterator[tuple[int, bytes]]:
    for skipped in range(0, min(size, _LARGEST_SEARCH), _CHUNK):
        yield start + skipped, elf.read(start + skipped, min(_CHUNK + _OVERLAP, size - skipped))
