"""ELF symbol tables as arrays, since a large library has too many symbols for an object each."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ENTRY = np.dtype(
    [
        ("name", "<u4"),
        ("info", "u1"),
        ("other", "u1"),
        ("section", "<u2"),
        ("address", "<u8"),
        ("size", "<u8"),
    ]
)
LONGEST_NAME = 1 << 14

_UNDEFINED, _ABSOLUTE = 0, 0xFFF1
_OBJECT, _FUNCTION, _INDIRECT_FUNCTION = 1, 2, 10
_LOCAL = 0
_HIDDEN_VERSION = 0x8000
_MOST_ALIASES = 64


class Symbol(NamedTuple):
    name: str
    address: int
    size: int


def text_at(strings: bytes, offset: int) -> str:
    end = strings.find(b"\0", offset, offset + LONGEST_NAME)
    return strings[offset : max(end, offset)].decode(errors="backslashreplace")


class SymbolTable:
    def __init__(self, entries: bytes, strings: bytes, versions: bytes = b"") -> None:
        self._entries = np.frombuffer(entries, ENTRY, len(entries) // ENTRY.itemsize)
        self._strings = strings + bytes(8)
        self._versions = np.frombuffer(versions, "<u2", len(versions) // 2)

    def __len__(self) -> int:
        return len(self._entries)

    def name(self, index: int) -> str:
        if index >= len(self):
            return ""
        return text_at(self._strings, int(self._entries["name"][index])).partition("@")[0]

    def defined(self, name: str) -> Symbol | None:
        found = [i for i in self._named(name) if self._entries["section"][i] != _UNDEFINED]
        return self._symbol(min(found, key=self._obscurity)) if found else None

    def starting_with(self, prefix: str) -> list[Symbol]:
        """`prefix` has at most seven bytes."""
        code = prefix.encode()
        mask, wanted = (1 << 8 * len(code)) - 1, int.from_bytes(code, "little")
        return [self._symbol(i) for i in np.flatnonzero(self._prefixes & mask == wanted).tolist()]

    def imports(self, name: str) -> bool:
        return any(self._entries["section"][i] == _UNDEFINED for i in self._named(name))

    def at(self, address: int) -> Symbol | None:
        """The function or object that holds `address`, under its most public name."""
        order, starts, ends = self._by_address
        after = int(starts.searchsorted(np.uint64(address), "right"))
        first = max(after - _MOST_ALIASES, 0)
        holders = first + np.flatnonzero(ends[first:after] > address)
        if not len(holders):
            return None
        aliases = order[holders[starts[holders] == starts[holders[-1]]]].tolist()
        return self._symbol(aliases[0] if len(aliases) == 1 else min(aliases, key=self._obscurity))

    def _symbol(self, index: int) -> Symbol:
        *_, address, size = self._entries[index].item()
        return Symbol(self.name(index), address, size)

    def _obscurity(self, index: int) -> tuple[bool, bool, int, int, str]:
        name = self.name(index)
        outdated = index < len(self._versions) and bool(self._versions[index] & _HIDDEN_VERSION)
        local = self._entries["info"][index] >> 4 == _LOCAL
        return local, outdated, len(name) - len(name.lstrip("_")), len(name), name

    def _named(self, name: str) -> Iterator[int]:
        prefix = np.uint64(int.from_bytes(name.encode()[:8], "little"))
        return (i for i in (self._prefixes == prefix).nonzero()[0].tolist() if self.name(i) == name)

    @cached_property
    def _prefixes(self) -> NDArray[np.uint64]:
        """Each name's first eight bytes as one word, zeroed from its terminator on."""
        words = np.ndarray(len(self._strings) - 7, "<u8", self._strings, strides=(1,))
        words = words[np.minimum(self._entries["name"], len(words) - 1)]
        zero_bytes = (words - 0x0101010101010101) & ~words & 0x8080808080808080
        prefixes: NDArray[np.uint64] = words & ((zero_bytes - 1) & ~zero_bytes)
        return prefixes

    @cached_property
    def _by_address(self) -> tuple[NDArray[np.intp], NDArray[np.uint64], NDArray[np.uint64]]:
        entries = self._entries
        kind, section = entries["info"] & 15, entries["section"]
        wanted = (kind == _OBJECT) | (kind == _FUNCTION) | (kind == _INDIRECT_FUNCTION)
        order = np.flatnonzero(wanted & (section != _UNDEFINED) & (section != _ABSOLUTE))
        order = order[entries["address"][order].argsort()]
        starts = entries["address"][order]
        return order, starts, starts + np.maximum(entries["size"][order], 1)
