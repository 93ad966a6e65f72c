"""Where the allocators that were traced may not tell the whole story."""

from collections.abc import Iterable, Iterator, Sequence

from memtrace.binary.allocators import frees_in_bulk, hidden_allocator, parse_custom
from memtrace.binary.elf import ElfFile
from memtrace.capture.image import Image


def gaps(image: Image, live_sites: Iterable[int]) -> Iterator[str]:
    # The guard probes no allocator, so there such a file costs only names.
    for path in sorted(image.modules.unreadable) if image.allocators else ():
        yield f"{path} could not be opened, so an allocator in it would be missed"
    for module in image.modules:
        if name := hidden_allocator(module.elf):
            yield (
                f"{module.elf.path} has {name} built in, but no symbols for it; "
                "install its debug file, or do not strip it"
            )
    if any(may_be_gone(image, site) for site in live_sites):
        yield "mi_heap_destroy frees blocks unseen, so those from mi_heap_* were not checked"


def is_partial(image: Image) -> bool:
    """Whether a traced allocator has entry points that could not be found."""
    return any(hidden_allocator(allocator.elf) for allocator in image.allocators)


def may_be_gone(image: Image, site: int) -> bool:
    """Whether the site's blocks may have been released with their whole heap."""
    from_a_heap = (image.stacks[site].allocator or "").startswith(("mi_heap_", "mi_theap_"))
    return from_a_heap and any(frees_in_bulk(module.elf) for module in image.modules)


def is_allocators_region(image: Image, site: int) -> bool:
    """Whether an allocator or the C library mapped it for itself, as musl does a guard page."""
    stack, program = image.stacks[site], image.executable
    if stack.allocator not in ("mmap", "mremap") or not stack.locations:
        return False
    caller = stack.locations[0].elf
    is_library = program is None or caller is not program.elf
    return is_library and any(allocator.elf is caller for allocator in image.allocators)


class PoolSearch:
    """Any process of a run may be the one with the functions that --allocator names."""

    def __init__(self, allocators: Sequence[str]) -> None:
        self._pools = [parse_custom(text).signatures for text in allocators]
        self._missing = [[signature.name for signature in pool] for pool in self._pools]

    def look_in(self, files: Iterable[ElfFile]) -> None:
        for elf in files:
            for index, pool in enumerate(self._pools):
                missing = [signature.name for signature in pool if not elf.symbol(signature.name)]
                self._missing[index] = min(self._missing[index], missing, key=len)

    def gaps(self) -> list[str]:
        return [
            f"--allocator was not traced: the program has no symbol {', '.join(names)}; "
            "check the name with `nm`"
            for names in self._missing
            if names
        ]
