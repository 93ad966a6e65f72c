"""Where the allocators that were traced may not tell the whole story."""

from collections.abc import Iterable, Iterator, Sequence

from memtrace.binary.allocators import Role, hidden_allocator, parse_custom
from memtrace.binary.bulk_frees import BULK_FREES
from memtrace.binary.demangle import demangle_all
from memtrace.binary.elf import ElfFile
from memtrace.capture.image import Image


def gaps(image: Image, live_sites: Sequence[int]) -> Iterator[str]:
    # The guard probes no allocator, so there such a file costs only names.
    for path in sorted(image.modules.unreadable) if image.allocators else ():
        yield f"{path} could not be opened, so an allocator in it would be missed"
    for module in image.modules:
        if name := hidden_allocator(module.elf):
            yield (
                f"{module.elf.path} has {name} built in, but no symbols for it; "
                "install its debug file, or do not strip it"
            )
    for cause, functions in swept_functions(image).items():
        if names := functions.intersection(image.stacks[site].allocator for site in live_sites):
            readable = demangle_all(names)
            listed = ", ".join(sorted(readable.get(name, name) for name in names))
            yield f"{cause} frees blocks unseen, so those from {listed} were not checked for leaks"


def is_partial(image: Image) -> bool:
    """Whether a traced allocator has entry points that could not be found."""
    return any(hidden_allocator(allocator.elf) for allocator in image.allocators)


def swept_functions(image: Image) -> dict[str, set[str]]:
    """For each way that the program has to free in bulk, whose blocks may have gone that way."""
    files = [module.elf for module in image.modules]
    swept: dict[str, set[str]] = {}
    for allocator in image.allocators:
        bulk_free = BULK_FREES.get(allocator.name)
        if not bulk_free or not bulk_free.is_possible(files):
            continue
        names = {function.name for function in allocator.functions}
        if not any(map(bulk_free.makes_default, files)):
            names = set(filter(bulk_free.chosen_by.fullmatch, names))
            # A block that is resized in place stays in its heap.
            if names & image.stacks.called:
                names |= {each.name for each in allocator.functions if each.role is Role.RESIZE}
        swept.setdefault(bulk_free.name, set()).update(names)
    return swept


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
