"""Readable names for C++ and Rust symbols."""

import re
from collections.abc import Iterable
from itertools import chain

import pycxxfilt

from memtrace.binary.isolation import isolated_map

_LONGEST_READABLE = 4096
# What compilers append to the parts and specialized copies of a function.
_CLONE_SUFFIX = re.compile(r"(\.(cold|part|isra|constprop|lto_priv|llvm|localalias)(\.\d+)?)+$")
# Rust's legacy mangling is C++'s, with a hash as the last name and punctuation spelled out.
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")
_RUST_ESCAPE = re.compile(r"(?:(?<![^:])_(?=\$))?\$(\w\w?|u[0-9a-f]{2,4})\$|\.\.")
_RUST_PUNCTUATION = {
    "SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ",",
}  # fmt: skip


def is_mangled(symbol: str) -> bool:
    return symbol.startswith(("_Z", "_R"))


def without_clone_suffix(symbol: str) -> str:
    return _CLONE_SUFFIX.sub("", symbol) or symbol


def demangle_all(symbols: Iterable[str]) -> dict[str, str]:
    """Leaves out those that are not mangled."""
    mangled = sorted(set(filter(is_mangled, symbols)))
    # A short name can expand without bound, or nest deeply enough to overflow the stack.
    names = isolated_map(_demangle, mangled)
    return {symbol: name for symbol, name in zip(mangled, names, strict=True) if name}


def _demangle(symbol: str) -> str | None:
    # LLVM rejects some parameter types that GCC writes, std::make_shared's for one. The name
    # before them, which ends in E, is still worth having.
    beginnings = (symbol[: end.end()] for end in re.finditer("E", symbol))
    name = next(filter(None, map(_demangle_exactly, chain([symbol], beginnings))), None)
    if not name:
        return None
    if _RUST_HASH.search(name):
        name = _RUST_ESCAPE.sub(_unescape, _RUST_HASH.sub("", name))
    return name if len(name) <= _LONGEST_READABLE else name[:_LONGEST_READABLE] + "..."


def _demangle_exactly(symbol: str) -> str | None:
    try:
        return pycxxfilt.demangle(symbol)
    except ValueError:
        return None


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    if not code:
        return "::"
    if len(code) > 2:
        return chr(int(code[1:], 16)).encode(errors="backslashreplace").decode()
    return _RUST_PUNCTUATION.get(code, escape[0])
