"""A program that asks for a block's real size may keep pointers beyond the size it requested."""

import numpy as np

from memtrace.analysis.reachability import Blocks
from memtrace.capture.image import Image

_QUERIES = ("malloc_usable_size", "nallocx", "sallocx", "xallocx", "mi_usable_size", "mi_expand")
_WITH_SIZE_CLASSES = ("jemalloc", "tcmalloc", "mimalloc")


def with_slack(image: Image, blocks: Blocks) -> Blocks:
    """The blocks at the sizes that the program may be using."""
    names = {allocator.name for allocator in image.allocators}
    has_classes = not names.isdisjoint(_WITH_SIZE_CLASSES)
    if not (has_classes or "glibc" in names) or not _may_ask(image):
        return blocks
    sizes, grown = blocks["size"], blocks.copy()
    if has_classes:
        # Four classes to each doubling, at least 16 bytes apart. tcmalloc's are mostly finer.
        _, bits = np.frexp(np.maximum(sizes, 1) - 1)
        steps = np.where(sizes <= 8, 8, 1 << np.maximum(bits.astype(np.int64) - 3, 4))
        grown["size"] += -sizes % steps.astype(np.uint64)
    else:
        # Chunks are multiples of 16 bytes, of which 8 hold the size.
        grown["size"] = np.maximum((sizes + 7 & ~np.uint64(15)) + 8, 24)
    return grown


def _may_ask(image: Image) -> bool:
    # A program with the allocator linked in imports nothing from it.
    linked_in = image.executable and any(
        allocator.elf is image.executable.elf and allocator.name in _WITH_SIZE_CLASSES
        for allocator in image.allocators
    )
    return bool(linked_in) or any(
        module.elf.imports(name) for module in image.modules for name in _QUERIES
    )
