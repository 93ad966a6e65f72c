"""Finds the call frame entry for an address, so that pyelftools decodes only that one."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from elftools.dwarf.callframe import CallFrameInfo
from elftools.dwarf.structs import DWARFStructs
from numpy.typing import NDArray

from memtrace.binary.elf import LARGEST_TABLE, PT_GNU_EH_FRAME, SHF_COMPRESSED, ElfFile, per_file

# Version 1, a 4-byte relative pointer, a 4-byte count, and a table of 4-byte offsets.
_USUAL_HEADER = b"\x01\x1b\x03\x3b"
_POINTER_FORMATS = {0: "<q", 3: "<I", 4: "<q", 11: "<i", 12: "<q"}
_PC_RELATIVE = 0x10
_LARGEST_ENTRY = 1 << 20


class Entry(NamedTuple):
    """How one stretch of code keeps its frame."""

    start: int
    end: int
    is_signal_frame: bool
    is_plain: bool  # in .eh_frame with no personality routine: an exception just passes through
    rows: list[dict[Any, Any]]  # pyelftools' table: "pc", "cfa" and a rule per register number


class _Table:
    def __init__(self, data: bytes, address: int, is_eh_frame: bool) -> None:
        self._data, self.address, self._is_eh_frame = data, address, is_eh_frame
        structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
        self._parser: Any = CallFrameInfo(
            io.BytesIO(data), len(data), address, structs, for_eh_frame=is_eh_frame
        )
        self._entries: dict[int, Entry | None] = {}
        self.index: NDArray[np.int64] = np.empty((2, 0), np.int64)  # first addresses, offsets

    def scan(self) -> "_Table":
        """Builds the index that the linker left out."""
        pairs = []
        try:
            for pair in self._starts():
                pairs.append(pair)
        except Exception:  # pyelftools raises all kinds on damage; earlier entries still serve
            pass
        self.index = np.array(sorted(pairs), np.int64).reshape(-1, 2).T.copy()
        return self

    def entry_at(self, address: int) -> Entry | None:
        after = int(self.index[0].searchsorted(address, "right"))
        if not after:
            return None
        offset = int(self.index[1, after - 1])
        if offset not in self._entries:
            self._entries[offset] = self._decode(offset)
        entry = self._entries[offset]
        return entry if entry and entry.start <= address < entry.end else None

    def _parse(self, offset: int) -> Any:
        if offset < 0 or struct.unpack_from("<I", self._data, offset)[0] > _LARGEST_ENTRY:
            raise ValueError("damaged call frame entry")
        return self._parser._parse_entry_at(offset)

    def _decode(self, offset: int) -> Entry | None:
        try:
            parsed = self._parse(offset)
            start = parsed["initial_location"]
            end, letters = start + parsed["address_range"], parsed.cie["augmentation"]
            is_plain = self._is_eh_frame and b"P" not in letters
            return Entry(start, end, b"S" in letters, is_plain, parsed.get_decoded().table)
        except Exception:  # as in scan
            return None

    def _starts(self) -> Iterator[tuple[int, int]]:
        encodings: dict[int, int] = {}
        at = 0
        while at + 8 < len(self._data):
            length, link = struct.unpack_from("<II", self._data, at)
            if not length:
                return
            if link != (0 if self._is_eh_frame else 0xFFFFFFFF):
                common = at + 4 - link if self._is_eh_frame else link
                if common not in encodings:
                    encodings[common] = self._parse(common).augmentation_dict.get("FDE_encoding", 0)
                encoding = encodings[common]
                (start,) = struct.unpack_from(_POINTER_FORMATS[encoding & 15], self._data, at + 8)
                if encoding & _PC_RELATIVE:
                    start += self.address + at + 8
                if 0 < start < 1 << 63:
                    yield start, at
            at += 4 + length


@per_file
def _eh_frame(elf: ElfFile) -> _Table:
    section, segment = elf.section(".eh_frame"), elf.segment(PT_GNU_EH_FRAME)
    header = elf.read(segment.address, segment.file_size) if segment else b""
    if not segment or segment.address >> 62 or len(header) < 12 or header[:4] != _USUAL_HEADER:
        return _Table(elf.contents(section), section.address if section else 0, True).scan()
    distance, count = struct.unpack_from("<iI", header, 4)
    address = segment.address + 4 + distance
    table = _Table(elf.read(address, section.size if section else LARGEST_TABLE), address, True)
    pairs = np.frombuffer(header, "<i4", 2 * min(count, (len(header) - 12) // 8), 12)
    origins = np.array([[segment.address], [segment.address - address]], np.int64)
    table.index = np.ascontiguousarray(pairs.reshape(-1, 2).T + origins)
    return table


@per_file
def _debug_frame(elf: ElfFile) -> _Table:
    section = elf.section(".debug_frame")
    data = elf.contents(section)
    if section and section.flags & SHF_COMPRESSED:
        try:
            data = zlib.decompressobj().decompress(data[24:], LARGEST_TABLE >> 3)
        except zlib.error:
            data = b""
    return _Table(data, 0, False).scan()


def function_index(elf: ElfFile) -> NDArray[np.int64]:
    """What .eh_frame_hdr holds or would hold: the functions' addresses, above their entries'."""
    table = _eh_frame(elf)
    return table.index + np.array([[0], [table.address]], np.int64)


def entry_at(elf: ElfFile, address: int) -> Entry | None:
    if not 0 <= address < 1 << 63:
        return None
    return _eh_frame(elf).entry_at(address) or _debug_frame(elf).entry_at(address)
