"""An x86-64 ELF file. Addresses are the file's own; a damaged part reads as missing.

Everything is read with pread: a mapping would raise SIGBUS if someone truncated the file.
"""

import os
import struct
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar

from memtrace.binary.paths import Root
from memtrace.binary.symtab import ENTRY, Symbol, SymbolTable, text_at

__all__ = ["ElfFile", "Section", "Segment", "Symbol", "per_file"]

MAGIC = b"\x7fELF"
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_GNU_EH_FRAME = 1, 2, 3, 4, 0x6474E550
PF_X = 1
SHF_COMPRESSED = 0x800
LARGEST_TABLE = 1 << 30

_SHT_SYMTAB, _SHT_NOBITS, _SHT_DYNSYM, _SHT_VERSYM = 2, 8, 11, 0x6FFFFFFF
_DT_NEEDED, _DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ = 1, 2, 5, 6, 7, 8
_DT_STRSZ, _DT_SONAME, _DT_JMPREL = 10, 14, 23
_EM_X86_64 = 62
_NT_GNU_BUILD_ID = 3
_HEADER = struct.Struct("<4sBB10xHH4xQQQ6xHHHHH")
_HEAD = 2048  # holds the segments' sizes and the build id
_SMALL = 1 << 16  # bounds the parts that are a few hundred bytes in a sound file

T = TypeVar("T")


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    file_size: int
    memory_size: int


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class ElfFile:
    def __init__(self, descriptor: int, path: str, root: Root | None = None) -> None:
        """Takes `descriptor` over. `path` is the target's name for the file.

        `root` is the target's root folder, where that is not ours.
        """
        self.descriptor = descriptor
        self.path = path
        self.root = root
        self.derived: dict[object, Any] = {}
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._size = os.fstat(descriptor).st_size
        self._head = self.bytes_at(0, _HEAD)
        header = _HEADER.unpack_from(self._head.ljust(_HEADER.size, b"\0"))
        magic, width, order, _, machine, self.entry, segments_at, sections_at = header[:8]
        _, segment_count, _, section_count, self._names_index = header[8:]
        self.is_elf: bool = magic == MAGIC
        self.is_x86_64: bool = self.is_elf and (width, order, machine) == (2, 1, _EM_X86_64)
        if not self.is_x86_64:
            segment_count = section_count = 0
        self._section_table = sections_at, section_count
        rows = self._rows("<IIQQ8xQQ8x", segments_at, segment_count * 56)
        self.segments = [Segment(*row) for row in rows]
        self.loads = [segment for segment in self.segments if segment.kind == PT_LOAD]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "ElfFile":
        """For paths that the user gave. process.modules opens those that a target names."""
        name = os.fsencode(path).decode(errors="backslashreplace")
        return cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK), name)

    def __repr__(self) -> str:
        return f"ElfFile({self.path!r})"

    def was_overwritten(self) -> bool:
        """Whether another file has been copied over it since it was opened."""
        return self.bytes_at(0, _HEAD) != self._head

    def bytes_at(self, offset: int, size: int) -> bytes:
        size = min(size, self._size - offset)
        if not 0 < size <= LARGEST_TABLE:
            return b""
        try:
            return os.pread(self.descriptor, size, offset)
        except OSError:
            return b""

    def read(self, address: int, size: int) -> bytes:
        """Up to `size` bytes; fewer where the segment or the file ends."""
        if not (load := self._load_at(address)):
            return b""
        skipped = address - load.address
        return self.bytes_at(load.offset + skipped, min(size, load.file_size - skipped))

    def file_offset(self, address: int) -> int:
        if not (load := self._load_at(address)):
            raise ValueError(f"{address:#x} is outside {self.path}")
        return address - load.address + load.offset

    def is_code(self, address: int) -> bool:
        load = self._load_at(address)
        return load is not None and bool(load.flags & PF_X)

    def segment(self, kind: int) -> Segment | None:
        return next((segment for segment in self.segments if segment.kind == kind), None)

    def section(self, name: str) -> Section | None:
        return self._sections_by_name.get(name)

    def contents(self, section: Section | None) -> bytes:
        return self.bytes_at(section.offset, section.size) if section else b""

    def symbol(self, name: str) -> Symbol | None:
        return self.dynamic_symbols.defined(name) or self.static_symbols.defined(name)

    def imports(self, name: str) -> bool:
        return self.dynamic_symbols.imports(name)

    def symbol_at(self, address: int) -> Symbol | None:
        if not 0 <= address < 1 << 64:
            return None
        return self.dynamic_symbols.at(address) or self.static_symbols.at(address)

    def slot_name(self, address: int) -> str | None:
        """The symbol whose address the loader writes into this slot of the offset table."""
        for start, size in ((_DT_JMPREL, _DT_PLTRELSZ), (_DT_RELA, _DT_RELASZ)):
            table = self.read(self._tag(start), self._tag(size))
            found = table.find(struct.pack("<Q", address))
            while found > 0 and found % 24:
                found = table.find(struct.pack("<Q", address), found + 1)
            if found >= 0:
                index = int.from_bytes(table[found + 12 : found + 16], "little")
                return self.dynamic_symbols.name(index) or None
        return None

    @cached_property
    def build_id(self) -> str | None:
        """In hex."""
        places = [(s.offset, s.file_size) for s in self.segments if s.kind == PT_NOTE][:8]
        if section := self.section(".note.gnu.build-id"):
            places.insert(0, (section.offset, section.size))
        for offset, size in places:
            notes, at = self.bytes_at(offset, min(size, _SMALL)), 0
            while at + 12 <= len(notes):
                name_size, size, kind = struct.unpack_from("<III", notes, at)
                start = at + 12 + (name_size + 3 & ~3)
                if kind == _NT_GNU_BUILD_ID and notes[at + 12 : start] == b"GNU\0":
                    return notes[start : start + size].hex() if 2 <= size <= 64 else None
                at = start + (size + 3 & ~3)
        return None

    @cached_property
    def interpreter(self) -> str | None:
        segment = self.segment(PT_INTERP)
        if not segment:
            return None
        return text_at(self.bytes_at(segment.offset, min(segment.file_size, _SMALL)), 0) or None

    @cached_property
    def soname(self) -> str | None:
        return next(self._dynamic_names(_DT_SONAME), None)

    @cached_property
    def needed(self) -> list[str]:
        return list(self._dynamic_names(_DT_NEEDED))

    @cached_property
    def static_symbols(self) -> SymbolTable:
        return self._symbol_section(_SHT_SYMTAB, b"") or SymbolTable(b"", b"")

    @cached_property
    def dynamic_symbols(self) -> SymbolTable:
        if table := self._symbol_section(_SHT_DYNSYM, self.contents(self._of_kind(_SHT_VERSYM))):
            return table
        # The loader needs no section headers. Without them, the table ends where the next begins.
        start = self._tag(_DT_SYMTAB)
        end = min((v for tag, v in self._dynamic if v > start and _is_table(tag)), default=start)
        return SymbolTable(
            self.read(start, (end - start) // ENTRY.itemsize * ENTRY.itemsize if start else 0),
            self.read(self._tag(_DT_STRTAB), self._tag(_DT_STRSZ)),
        )

    @cached_property
    def _sections(self) -> list[Section]:
        offset, count = self._section_table
        return [Section(*row) for row in self._rows("<IIQQQQI20x", offset, count * 64)]

    @cached_property
    def _sections_by_name(self) -> dict[str, Section]:
        names = self._linked(self._names_index)
        present = (section for section in self._sections if section.kind != _SHT_NOBITS)
        return {text_at(names[s.name : s.name + 64], 0): s for s in present}

    @cached_property
    def _dynamic(self) -> list[tuple[int, ...]]:
        segment = self.segment(PT_DYNAMIC)
        rows = self._rows("<QQ", segment.offset, min(segment.file_size, _SMALL)) if segment else []
        return rows[: next((i for i, row in enumerate(rows) if not row[0]), len(rows))]

    def _tag(self, wanted: int) -> int:
        return next((value for tag, value in self._dynamic if tag == wanted), 0)

    def _dynamic_names(self, wanted: int) -> Iterator[str]:
        strings = self._tag(_DT_STRTAB)
        return (text_at(self.read(strings + v, 4096), 0) for t, v in self._dynamic if t == wanted)

    def _of_kind(self, kind: int) -> Section | None:
        return next((section for section in self._sections if section.kind == kind), None)

    def _linked(self, index: int) -> bytes:
        return self.contents(self._sections[index]) if index < len(self._sections) else b""

    def _symbol_section(self, kind: int, versions: bytes) -> SymbolTable | None:
        section = self._of_kind(kind)
        if not section:
            return None
        return SymbolTable(self.contents(section), self._linked(section.link), versions)

    def _load_at(self, address: int) -> Segment | None:
        return next((s for s in self.loads if 0 <= address - s.address < s.file_size), None)

    def _rows(self, layout: str, offset: int, size: int) -> list[tuple[int, ...]]:
        data = self.bytes_at(offset, size)
        whole = len(data) - len(data) % struct.calcsize(layout)
        return list(struct.iter_unpack(layout, data[:whole]))


def _is_table(tag: int) -> bool:
    """Whether a dynamic tag's value is the address of a table: hashes, strings, versions."""
    return tag in (4, _DT_STRTAB, _DT_RELA, _DT_JMPREL, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFE)


def per_file(compute: Callable[..., T]) -> Callable[..., T]:
    """Caches `compute(elf, *arguments)` for as long as the file is in use."""

    @wraps(compute)
    def cached(elf: ElfFile, *arguments: object) -> T:
        key = compute, arguments
        if key not in elf.derived:
            elf.derived[key] = compute(elf, *arguments)
        result: T = elf.derived[key]
        return result

    return cached
