"""Finds the allocators that a file defines, by their symbols."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from memtrace.analysis.events import Family
from memtrace.binary import entry_points
from memtrace.binary.elf import ElfFile, per_file
from memtrace.binary.signatures import (
    CustomAllocator,
    Role,
    Signature,
    parse_custom,
    parse_signatures,
)
from memtrace.binary.stripped import borrow_symbols, built_in_allocator, is_stripped

__all__ = [
    "Allocator",
    "CustomAllocator",
    "Function",
    "Role",
    "find_allocators",
    "hidden_allocator",
    "is_sanitized",
    "mapping_functions",
    "parse_custom",
]

_UNKNOWN = "own malloc"
_THROWS = re.compile(r"(_Zn[wa]m|(tc|mi|mi_t?heap_alloc)_new)(?!.*nothrow)")
_LEAF_FREE = re.compile(r"(je_|_rjem_|tc_|mi_)?(free|dallocx|sdallocx)")
_SANITIZER_STARTS = ("__asan_init", "__tsan_init", "__msan_init", "__lsan_init", "__hwasan_init")
_SANITIZER_LIBRARY = re.compile(r"lib(clang_rt\.)?(a|t|m|l|hwa)san[.-]")


@dataclass(frozen=True)
class Function:
    """An entry point. The arguments are indexes of argument registers."""

    name: str
    address: int
    size: int
    role: Role
    family: Family = Family.MALLOC
    pointer_argument: int | None = None
    size_argument: int | None = None
    count_argument: int | None = None  # multiplies the size
    result_argument: int | None = None  # where the block goes if the function returns 0
    throws: bool = False  # an exception may pass through it, so it takes no return probe
    wraps: bool = False  # a FREE function that may enter another entry point
    rounds_to_page: bool = False
    returns_string: bool = False  # no argument gives the size: the block is as long as its text


@dataclass(frozen=True)
class Allocator:
    name: str
    functions: tuple[Function, ...]
    elf: ElfFile

    @property
    def internal_code(self) -> tuple[range, ...]:
        """Code whose calls of free are the allocator's own housekeeping."""
        from memtrace.binary.housekeeping import internal_code  # loads pyelftools

        return internal_code(self.elf, self.name)


def find_allocators(elf: ElfFile, custom: Sequence[CustomAllocator] = ()) -> list[Allocator]:
    taken: set[int] = set()
    found = []
    if is_stripped(elf) and (custom or _is_static_program(elf) or hidden_allocator(elf)):
        borrow_symbols(elf)
    for name, functions in [*_built_in(elf), *_pools(elf, custom)]:
        distinct = []
        for function in functions:
            if function.address not in taken:
                taken.add(function.address)
                distinct.append(function)
        if distinct:
            found.append(Allocator(name, tuple(distinct), elf))
    return found


def hidden_allocator(elf: ElfFile) -> str | None:
    """A known allocator in the file whose own entry points have been stripped of their names."""
    name = built_in_allocator(elf) if is_stripped(elf) else None
    if name == "mimalloc" and elf.symbol("PyMem_RawMalloc"):
        return None  # CPython's copy is a pool for its objects, and never stands in for malloc
    return name if name and not any(_prefixed(elf)) else None


def mapping_functions(elf: ElfFile) -> list[Function]:
    """The C library's mmap, munmap and mremap, which return -1 when they fail."""
    if not _c_library(elf):
        return []
    functions = _functions(elf, parse_signatures(entry_points.MAPPINGS), Family.MAPPING)
    return [replace(f, role=Role.FREE) if f.name == "munmap" else f for f in functions]


@per_file
def is_sanitized(elf: ElfFile) -> bool:
    """Whether a sanitizer's run-time, which brings its own allocator, is linked in or needed."""
    return any(map(_SANITIZER_LIBRARY.match, elf.needed)) or any(
        elf.symbol(name) or elf.imports(name) for name in _SANITIZER_STARTS
    )


def _built_in(elf: ElfFile) -> list[tuple[str, list[Function]]]:
    # Before glibc 2.34 the loader exports a minimal malloc, whose blocks are never freed.
    if (elf.soname or "").startswith("ld-linux"):
        return []
    found = {name: list(signatures) for name, signatures in _prefixed(elf)}
    standard = _standard_owner(elf, list(found))
    if standard:
        text = entry_points.STANDARD
        if standard not in ("glibc", "musl"):
            text += entry_points.EXTENSIONS
        # An unknown library's operator new may well bypass its malloc. A program's seldom does.
        if standard in found or (standard == _UNKNOWN and elf.soname):
            text += " " + entry_points.OPERATORS
        # The standard names come first, so that they win over their aliases.
        found = {standard: [*parse_signatures(text), *found.pop(standard, [])], **found}
    return [
        (name, [_with_wrapping(f, name) for f in _functions(elf, signatures, Family.MALLOC)])
        for name, signatures in found.items()
    ]


def _prefixed(elf: ElfFile) -> Iterator[tuple[str, Iterable[Signature]]]:
    """The known allocators in the file, with the functions that they have under their own names."""
    common = f"{entry_points.STANDARD} {entry_points.EXTENSIONS} "
    jemalloc = [
        signature
        for prefix in entry_points.JEMALLOC_PREFIXES
        if elf.symbol(prefix + "malloc" if prefix else "mallocx")
        for signature in _with_prefix(prefix, (common if prefix else "") + entry_points.JEMALLOC)
    ]
    if jemalloc:
        yield "jemalloc", jemalloc
    if _defines(elf, "tc_malloc", "tc_free"):
        yield "tcmalloc", _with_prefix("tc_", common + entry_points.TCMALLOC)
    if _defines(elf, "mi_free") and any(
        _defines(elf, name) for name in ("mi_malloc", "mi_malloc_aligned", "mi_heap_malloc")
    ):
        per_heap = entry_points.MIMALLOC_PER_HEAP
        signatures = _with_prefix("mi_", common + per_heap + entry_points.MIMALLOC)
        for prefix in ("mi_heap_", "mi_theap_"):
            signatures += _with_prefix(prefix, per_heap.replace(":", ":_,"))
        yield "mimalloc", signatures


def _standard_owner(elf: ElfFile, known: list[str]) -> str | None:
    """Which allocator the file's plain malloc belongs to."""
    malloc = elf.symbol("malloc")
    if not malloc:
        return None
    own_names = {"tcmalloc": "tc_malloc", "mimalloc": "mi_malloc"}
    for name in known:
        alias = elf.symbol(own_names.get(name, "mallocx"))
        if alias and (name == "jemalloc" or alias.address == malloc.address):
            return name
    library = _c_library(elf)
    if library == "glibc" and (alias := elf.symbol("__libc_malloc")):
        return library if alias.address == malloc.address else _UNKNOWN
    if library == "musl" and (
        elf.dynamic_symbols.defined("_dlstart")
        or _defines(elf, "__libc_malloc_impl")
        or _defines(elf, "__libc_malloc")
    ):
        return library
    return known[0] if known else _UNKNOWN


def _c_library(elf: ElfFile) -> str | None:
    if _defines(elf, "gnu_get_libc_version") or _defines(elf, "__libc_setup_tls"):
        return "glibc"
    if _defines(elf, "_dlstart") or _defines(elf, "__init_libc"):
        return "musl"
    return None


def _is_static_program(elf: ElfFile) -> bool:
    return not elf.needed and not elf.soname


def _pools(elf: ElfFile, custom: Sequence[CustomAllocator]) -> Iterator[tuple[str, list[Function]]]:
    for pool in custom:
        functions = _functions(elf, pool.signatures, Family.POOL)
        # Half a pool would give false leaks, or false invalid frees.
        if len(functions) == len(pool.signatures):
            yield pool.signatures[0].name, [_with_wrapping(f, "") for f in functions]


def _functions(elf: ElfFile, signatures: Iterable[Signature], family: Family) -> list[Function]:
    return [
        Function(
            signature.name,
            symbol.address,
            symbol.size,
            signature.role,
            family,
            pointer_argument=signature.position("ptr"),
            size_argument=signature.position("size"),
            count_argument=signature.position("count"),
            result_argument=signature.position("out"),
            throws=bool(_THROWS.match(signature.name)),
            rounds_to_page=signature.name.endswith("pvalloc"),
            returns_string=signature.role is Role.ALLOCATE and "size" not in signature.arguments,
        )
        for signature in signatures
        if (symbol := elf.symbol(signature.name)) and elf.is_code(symbol.address)
    ]


def _with_wrapping(function: Function, allocator: str) -> Function:
    known = allocator in ("glibc", "musl", "jemalloc", "tcmalloc", "mimalloc")
    is_leaf = known and _LEAF_FREE.fullmatch(function.name)
    return replace(function, wraps=function.role is Role.FREE and not is_leaf)


def _with_prefix(prefix: str, text: str) -> list[Signature]:
    return [
        replace(signature, name=prefix + signature.name) for signature in parse_signatures(text)
    ]


def _defines(elf: ElfFile, *names: str) -> bool:
    return all(map(elf.symbol, names))
