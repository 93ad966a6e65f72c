"""Source lines and inlined calls from DWARF. Only for use in an isolated child."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from ctypes import c_int, c_uint64, c_void_p
from functools import cached_property
from operator import itemgetter
from typing import Any

from memtrace.binary import libdw
from memtrace.binary.libdw import Attribute, Die

# A function's linkage name and plain name, then a file and line in it.
Location = tuple[str | None, str | None, str | None, int | None]

_AT_NAME, _AT_COMP_DIR, _AT_CALL_FILE, _AT_CALL_LINE = 0x03, 0x1B, 0x58, 0x59
_AT_LINKAGE_NAME, _AT_MIPS_LINKAGE_NAME = 0x6E, 0x2007
_TAG_BLOCK, _TAG_INLINED, _TAG_TRY, _TAG_CATCH = 0x0B, 0x1D, 0x32, 0x25
_DEEPEST_NESTING = 256


class _Spans:
    """Finds which of some entries covers an address."""

    def __init__(self, entries: Iterable[Die]) -> None:
        spans = [(start, end, entry) for entry in entries for start, end in _ranges(entry)]
        self._spans = sorted(spans, key=itemgetter(0, 1))

    def at(self, address: int) -> Die | None:
        after = bisect_right(self._spans, address, key=itemgetter(0))
        return self._spans[after - 1][2] if after and address < self._spans[after - 1][1] else None


class Dwarf:
    def __init__(self, descriptor: int, shared_descriptor: int | None) -> None:
        """`shared_descriptor` is the file into which dwz has moved the common entries."""
        self._descriptors = descriptor, shared_descriptor
        self._library = libdw.load()
        self._inside: dict[int, _Spans] = {}

    def locate(self, address: int) -> list[Location]:
        """The innermost inlined call first."""
        unit = Die()
        if not self._library.dwarf_addrdie(self._handle, address, unit):
            # Clang leaves its units out of .debug_aranges.
            if not (found := self._units.at(address)):
                return []
            unit = found
        folder = _text(unit, _AT_COMP_DIR) or ""
        file, line = self._line_at(unit, address)
        locations: list[Location] = []
        for scope in reversed(self._functions_at(unit, address)):
            linkage = _text(scope, _AT_LINKAGE_NAME) or _text(scope, _AT_MIPS_LINKAGE_NAME)
            locations.append((linkage, _text(scope, _AT_NAME), _path(folder, file), line or None))
            file, line = self._call_of(unit, scope)
        return locations or [(None, None, _path(folder, file), line or None)]

    @cached_property
    def _handle(self) -> int | None:
        own, shared = self._descriptors
        handle: int | None = self._library.dwarf_begin(own, 0)
        if handle and shared is not None and (other := self._library.dwarf_begin(shared, 0)):
            self._library.dwarf_setalt(handle, other)
        return handle

    @cached_property
    def _units(self) -> _Spans:
        units, cursor = [], c_uint64()
        while not self._library.dwarf_get_units(
            self._handle, cursor.value, cursor, None, None, unit := Die(), None
        ):
            units.append(unit)
        return _Spans(units)

    def _functions_at(self, unit: Die, address: int) -> list[Die]:
        if unit.address not in self._inside:
            self._inside[unit.address] = _Spans(_functions(unit))
        scope = self._inside[unit.address].at(address)
        functions = [scope] if scope else []
        for _ in range(_DEEPEST_NESTING):
            if not scope:
                break
            if scope.address not in self._inside:
                self._inside[scope.address] = _Spans(_nested_scopes(scope))
            scope = self._inside[scope.address].at(address)
            if scope and self._library.dwarf_tag(scope) == _TAG_INLINED:
                functions.append(scope)
        return functions

    def _line_at(self, unit: Die, address: int) -> tuple[bytes | None, int]:
        row, line = self._library.dwarf_getsrc_die(unit, address), c_int()
        self._library.dwarf_lineno(row, line)
        return self._library.dwarf_linesrc(row, None, None), max(line.value, 0)

    def _call_of(self, unit: Die, scope: Die) -> tuple[bytes | None, int]:
        files, index = c_void_p(), _number(scope, _AT_CALL_FILE)
        if index is None or self._library.dwarf_getsrcfiles(unit, files, None):
            return None, 0
        line = _number(scope, _AT_CALL_LINE) or 0
        return self._library.dwarf_filesrc(files, index, None, None), line if line < 1 << 31 else 0


def _functions(unit: Die) -> list[Die]:
    functions = []

    def keep(entry: Any, _: object) -> int:
        functions.append(Die.from_buffer_copy(entry.contents))
        return 0

    libdw.load().dwarf_getfuncs(unit, libdw.DieCallback(keep), None, 0)
    return functions


def _nested_scopes(parent: Die) -> Iterator[Die]:
    library, child = libdw.load(), Die()
    ended = library.dwarf_child(parent, child)
    while not ended:
        if library.dwarf_tag(child) in (_TAG_BLOCK, _TAG_INLINED, _TAG_TRY, _TAG_CATCH):
            yield Die.from_buffer_copy(child)
        ended = library.dwarf_siblingof(child, child)


def _ranges(entry: Die) -> Iterator[tuple[int, int]]:
    base, start, end, cursor = c_uint64(), c_uint64(), c_uint64(), 0
    while (cursor := libdw.load().dwarf_ranges(entry, cursor, base, start, end)) > 0:
        if 1 < start.value < end.value:  # linkers move discarded code to address 0 or 1
            yield start.value, end.value


def _text(entry: Die, name: int) -> str | None:
    library, attribute = libdw.load(), Attribute()
    value = library.dwarf_formstring(library.dwarf_attr_integrate(entry, name, attribute))
    return value.decode(errors="backslashreplace") if value else None


def _number(entry: Die, name: int) -> int | None:
    library, attribute, value = libdw.load(), Attribute(), c_uint64()
    failed = library.dwarf_formudata(library.dwarf_attr_integrate(entry, name, attribute), value)
    return None if failed else value.value


def _path(folder: str, file: bytes | None) -> str | None:
    if not file:
        return None
    name = file.decode(errors="backslashreplace")
    # Distributions build with a relative folder, which libdw has put in front of some names.
    if not name.startswith(("/", folder + "/")) and folder:
        name = f"{folder}/{name}"
    return os.path.normpath(name)
