"""Makes sure that an allocator's code is that of its file, before it is probed or patched."""

import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from memtrace.binary.allocators import Allocator, Function
from memtrace.binary.elf import Symbol
from memtrace.capture.gate.program import RING_NAME, STUBS_NAME, named
from memtrace.capture.image import Image
from memtrace.capture.source import UntraceableError
from memtrace.process.keeper.client import Keeper
from memtrace.process.mappings import read_mappings
from memtrace.process.modules import Module

Result = TypeVar("Result")

_COMPARED_BYTES = 64
_BREAKPOINT = 0xCC
_BREAKPOINT_PATIENCE = 2.0
# The threads that do stop wait meanwhile, so the first tries are short and a rest follows each.
_SECONDS_TO_STOP, _REST = (0.05, 0.1, *[0.25] * 6), 0.2


def restore_and_check(keeper: Keeper, image: Image, allocators: Iterable[Allocator]) -> None:
    """Removes the patches of a memtrace that was killed, and refuses any other difference.

    No such memtrace can be alive, because the keeper is the process's only tracer.
    """
    _remove_old_patches(keeper, image)
    for allocator in allocators:
        for module in (module for module in whole_modules(image) if module.elf is allocator.elf):
            for function in allocator.functions:
                require_unchanged(image, module, function)


def whole_modules(image: Image) -> list[Module]:
    """Without the pieces of code that a JIT compiler has mapped a second time."""
    return [m for m in image.modules if m.elf.loads and m.start <= m.bias + m.elf.loads[0].address]


def require_unchanged(image: Image, module: Module, function: Function | Symbol) -> None:
    size = min(function.size or _COMPARED_BYTES, _COMPARED_BYTES)
    expected = module.elf.read(function.address, size)
    deadline = time.monotonic() + _BREAKPOINT_PATIENCE
    while changed := _changes(image, module.bias + function.address, expected):
        # The kernel takes a moment to remove the uprobes of a tracer that has ended.
        if changed != {_BREAKPOINT} or time.monotonic() > deadline:
            raise UntraceableError(
                f"its {function.name} differs from {module.elf.path}: another tool has patched "
                "or is probing it; end that tool, or restart the program"
            )
        time.sleep(0.01)


def call_stopped(keeper: Keeper, pid: int, function: Callable[..., Result], *rest: Any) -> Result:
    """Keeper.call, with more tries for threads that cannot be stopped just now."""
    for seconds in _SECONDS_TO_STOP:
        try:
            return keeper.call(pid, function, *rest, seconds=seconds)
        except TimeoutError:
            time.sleep(_REST)
    raise UntraceableError("its threads cannot all be stopped; one may be waiting for a disk")


def _changes(image: Image, address: int, expected: bytes) -> set[int]:
    found = image.memory.read(address, len(expected))
    return {now for now, before in zip(found, expected, strict=False) if now != before}


def _remove_old_patches(keeper: Keeper, image: Image) -> None:
    mappings = read_mappings(image.pid)
    image.private_ranges += [(ring.start, ring.end) for ring in named(mappings, RING_NAME)]
    if not (old_stubs := named(mappings, STUBS_NAME)):
        return
    # Most processes have no gate, and need not wait for these imports.
    from memtrace.capture.gate.install import remove
    from memtrace.capture.gate.stubs import Patch, find_patches

    patches = [
        Patch(address, jump, module.elf.read(address - module.bias, len(jump)))
        for stubs in old_stubs
        for address, jump in find_patches(image.memory, stubs)
        if (module := image.modules.find(address))
    ]
    if patches:
        call_stopped(keeper, image.pid, remove, image.pid, patches)
