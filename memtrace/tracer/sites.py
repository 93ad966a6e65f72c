"""What a site's stack says about who made the call."""

import re
from collections.abc import Iterable
from itertools import takewhile

from memtrace.binary.demangle import demangle_all
from memtrace.binary.elf import ElfFile, per_file
from memtrace.capture.guard.library import SONAME as GUARD
from memtrace.capture.image import Image
from memtrace.capture.stacks import Location, RawStack
from memtrace.process.modules import Module
from memtrace.tracer.coverage import is_allocators_region, swept_functions

_RUNTIMES = (
    "libc.so",
    "libc.musl",
    "libstdc++.so",
    "libc++.so",
    "libc++abi.so",
    "libgcc_s.so",
    "ld-",
    GUARD,
)
_RUNTIME_FUNCTIONS = ("_IO_file_doallocate", "_IO_wfile_doallocate", "_dl_", "_nl_", "__libc_")
_OPENERS = re.compile(
    r".*(fopen|fdopen|popen|fmemopen|memstream|tmpfile|fopencookie)(64|_internal)?"
)
_TCMALLOC_SET_UP = ("_ZN15MallocExtension", "_ZN13TCMallocGuard")
_NEW_AND_DELETE = ("_Znw", "_Zna", "_Zdl", "_Zda")


def function_at(location: Location) -> str:
    symbol = location.elf.symbol_at(location.address) if location.elf else None
    return symbol.name if symbol else ""


def variable_at(module: Module, address: int) -> str | None:
    symbol = module.elf.symbol_at(address - module.bias)
    return symbol and demangle_all([symbol.name]).get(symbol.name, symbol.name)


def is_loaders(image: Image, site: int) -> bool:
    """Whether glibc's loader made the call. musl's loader is its whole C library."""
    locations, loader = image.stacks[site].locations, image.loader
    if not (locations and loader and locations[0].elf is loader.elf):
        return False
    return all(allocator.elf is not loader.elf for allocator in image.allocators)


def pinned_among(image: Image, sites: Iterable[int]) -> list[int]:
    """The sites whose blocks are never leaks."""
    swept = {name for names in swept_functions(image).values() for name in names}
    return [s for s in sites if image.stacks[s].allocator in swept or _is_kept_unseen(image, s)]


def _is_kept_unseen(image: Image, site: int) -> bool:
    """The loader keeps some blocks in ways that no scan sees, and tcmalloc drops one of its own."""
    if is_loaders(image, site) or is_allocators_region(image, site):
        return True
    return any(
        location.elf
        and _holds_tcmalloc(location.elf)
        and function_at(location).startswith(_TCMALLOC_SET_UP)
        for location in image.stacks[site].locations[:4]
    )


@per_file
def _holds_tcmalloc(elf: ElfFile) -> bool:
    return elf.symbol("tc_malloc") is not None


def is_judged(image: Image, site: int) -> bool:
    """Whether a free here of something that is no live block is the program's fault.

    The loader frees blocks from before the allocator was loaded. When a thread ends, glibc passes
    the blocks in its cache through free a second time.
    """
    locations = image.stacks[site].locations
    if not locations or is_loaders(image, site):
        return False
    elf, address = locations[0]
    return not any(
        address in code
        for allocator in image.allocators
        if allocator.elf is elf
        for code in allocator.internal_code
    )


def is_runtime(location: Location) -> bool:
    if location.elf and (location.elf.soname or "").startswith(_RUNTIMES):
        return True
    return function_at(location).startswith(_RUNTIME_FUNCTIONS)


def opens_a_stream(locations: tuple[Location, ...]) -> bool:
    """The C library lists its open streams, but closing them is up to the program."""
    calls = [function_at(location) for location in takewhile(is_runtime, locations)]
    return any(_OPENERS.fullmatch(name) for name in calls) or _is_fopens_helper(locations[0])


def _is_fopens_helper(location: Location) -> bool:
    """fopen jumps to a helper just before it, which has no public name."""
    fopen = location.elf.symbol("fopen") if location.elf else None
    return (
        fopen is not None
        and not function_at(location)
        and 0 < fopen.address - location.address < 512
    )


def from_allocators_caller(stack: RawStack) -> RawStack:
    """C++'s new and delete reach the probes through malloc and free, but are the allocator too."""
    # The guard wraps some of libc's functions, which is no concern of the program's.
    locations = tuple(each for each in stack.locations if not each.elf or each.elf.soname != GUARD)
    allocator = stack.allocator
    while len(locations) > 1 and (name := function_at(locations[0])).startswith(_NEW_AND_DELETE):
        locations, allocator = locations[1:], name
    return RawStack(locations, stack.cut, allocator)
