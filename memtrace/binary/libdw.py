"""The calls into elfutils' libdw that memtrace makes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class Die(ctypes.Structure):
    """Dwarf_Die: one debugging information entry."""

    _fields_ = (("address", c_void_p), ("private", c_void_p * 3))


class Attribute(ctypes.Structure):
    _fields_ = (("private", c_void_p * 3),)


DieCallback = ctypes.CFUNCTYPE(c_int, POINTER(Die), c_void_p)

_DIE, _WORD, _ATTRIBUTE = POINTER(Die), POINTER(c_uint64), POINTER(Attribute)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "begin": (c_void_p, c_int, c_int),
    "setalt": (None, c_void_p, c_void_p),
    "addrdie": (c_void_p, c_void_p, c_uint64, _DIE),
    "get_units": (c_int, c_void_p, c_void_p, _WORD, c_void_p, c_void_p, _DIE, _DIE),
    "getfuncs": (c_ssize_t, _DIE, DieCallback, c_void_p, c_ssize_t),
    "child": (c_int, _DIE, _DIE),
    "siblingof": (c_int, _DIE, _DIE),
    "tag": (c_int, _DIE),
    "ranges": (c_ssize_t, _DIE, c_ssize_t, _WORD, _WORD, _WORD),
    "attr_integrate": (c_void_p, _DIE, c_int, _ATTRIBUTE),
    "formstring": (c_char_p, c_void_p),
    "formudata": (c_int, c_void_p, _WORD),
    "getsrc_die": (c_void_p, _DIE, c_uint64),
    "linesrc": (c_char_p, c_void_p, c_void_p, c_void_p),
    "lineno": (c_int, c_void_p, POINTER(c_int)),
    "getsrcfiles": (c_int, _DIE, POINTER(c_void_p), c_void_p),
    "filesrc": (c_char_p, c_void_p, c_size_t, c_void_p, c_void_p),
}


@cache
def load() -> ctypes.CDLL:
    """The libdw in drgn's wheel, or the system's where drgn was built against that.

    drgn itself gives neither linkage names nor the compilation folder, and is slow to load.
    """
    drgn = find_spec("drgn")
    packages = Path(drgn.origin).parents[1] if drgn and drgn.origin else Path("/")
    library = ctypes.CDLL(str(next(packages.glob("drgn.libs/libdw-*"), "libdw.so.1")))
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, f"dwarf_{name}")
        function.restype, function.argtypes = result, arguments
    return library
