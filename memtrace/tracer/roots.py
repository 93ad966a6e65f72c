"""Which registers are roots, and which memory is not: dead frames, and the allocator's own."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from memtrace.binary.unwind import saved_registers
from memtrace.binary.walk import Frame, Step, step
from memtrace.capture.image import Image
from memtrace.capture.stacks import Location
from memtrace.capture.unwinding import rule_for
from memtrace.process.keeper.messages import ThreadState
from memtrace.process.mappings import Mapping
from memtrace.process.x86_64 import CALLEE_SAVED, PAGE, RED_ZONE, Registers

_MOST_FRAMES_OF_EXIT = 5
_MOST_START_UP_FRAMES = 3
_ARENA_HEAP_ALIGNMENT = 64 << 20
_ARENA_WORDS = 268  # of glibc's malloc_state, through the end of its bins
_EMPTY_BINS_TO_RECOGNISE = 8
_THREAD_BLOCK_WITHIN = 2 * PAGE  # of the top of a thread's stack


class ThreadRoots:
    """What one thread holds: its registers, and its stack from `sp` up."""

    def __init__(self, image: Image, state: ThreadState, exiting: bool) -> None:
        self.thread = state.thread
        self.thread_block = state.registers.fs_base
        if exiting:
            self.sp, values = _above_exit(image, state.registers)
            self.values = np.array([*values, self.thread_block], np.uint64)
        else:
            self.sp = state.registers.rsp - RED_ZONE
            self.values = np.frombuffer(bytes(state.registers) + state.vector_registers, np.uint64)


def _above_exit(image: Image, registers: Registers) -> tuple[int, list[int]]:
    """The frames of `exit` lie over stale data, so go back to its caller's state."""
    frame = Frame(registers.rip, registers.rsp, registers.rbp % (1 << 64))
    values = {name: getattr(registers, name) % (1 << 64) for name in CALLEE_SAVED}
    as_they_are = frame.sp, list(values.values())
    library = image.locate(frame.ip).elf
    for _ in range(_MOST_FRAMES_OF_EXIT):
        elf, address = location = image.locate(frame.ip)
        outcome, frame = step(frame, rule_for(image, frame.ip), image.memory.word)
        if elf is None or elf is not library or outcome is not Step.MOVED:
            break
        for name, offset in saved_registers(elf, address).items():
            values[name] = image.memory.word(frame.sp + offset) or 0
        if _is_in(location, "exit") or _is_in(location, "quick_exit"):
            top = _top_if_only_start_up_is_left(image, frame, location)
            return (top, []) if top else (frame.sp, list(values.values()))
    return as_they_are


def _is_in(location: Location, function: str) -> bool:
    symbol = location.elf.symbol(function) if location.elf else None
    return symbol is not None and 0 <= location.address - symbol.address < symbol.size


def _top_if_only_start_up_is_left(image: Image, frame: Frame, exit_call: Location) -> int | None:
    """After main returns, the C library's frames hold nothing but leftovers from constructors."""
    static = image.executable is not None and image.executable.elf is exit_call.elf
    for _ in range(_MOST_START_UP_FRAMES):
        elf, address = image.locate(frame.ip)
        outcome, caller = step(frame, rule_for(image, frame.ip), image.memory.word)
        if outcome is Step.ENDED:
            return frame.sp
        symbol = elf.symbol_at(address) if elf and static else None
        starts_up = not static or (symbol is not None and symbol.name.startswith("__libc_start"))
        if outcome is Step.CUT or elf is not exit_call.elf or not starts_up:
            break
        frame = caller
    return None


def stack_mappings(
    mappings: list[Mapping], threads: list[ThreadRoots]
) -> Iterator[tuple[Mapping, ThreadRoots]]:
    """Only stacks that are a mapping of their own: a coroutine's has live data below it."""
    starts = [mapping.start for mapping in mappings]
    for thread in threads:
        index = bisect_right(starts, thread.sp) - 1
        mapping = mappings[index]
        own = _is_guarded(mappings, index) and 0 < mapping.end - thread.thread_block <= 2 * PAGE
        if thread.sp < mapping.end and (own or mapping.path == "[stack]"):
            yield mapping, thread


def dead_frames(
    image: Image, mappings: list[Mapping], threads: list[ThreadRoots]
) -> Iterator[tuple[int, int]]:
    for mapping, thread in stack_mappings(mappings, threads):
        yield mapping.start, thread.sp
    # glibc keeps the stacks of finished threads for reuse.
    in_use = np.array([(thread.thread_block, thread.sp) for thread in threads], np.int64)
    for index, mapping in enumerate(mappings):
        if _is_guarded(mappings, index):
            is_used = ((mapping.start <= in_use) & (in_use < mapping.end)).any()
            if not is_used and (block := _thread_block(image, mapping)):
                yield mapping.start, block


def is_on_a_stack(image: Image, mappings: list[Mapping], address: int) -> bool:
    index = bisect_right(mappings, address, key=lambda mapping: mapping.start) - 1
    if index < 0 or address >= mappings[index].end:
        return False
    if mappings[index].path == "[stack]":
        return True
    return _is_guarded(mappings, index) and address < _thread_block(image, mappings[index])


def _thread_block(image: Image, stack: Mapping) -> int:
    """glibc puts it at the top of a thread's stack, and starts it with pointers to itself."""
    start = stack.end - _THREAD_BLOCK_WITHIN
    words = image.memory.resident_words(start, stack.end)
    places = _places(start, words)[:-2]
    return int(places[(words[:-2] == places) & (words[2:] == places)].max(initial=0))


def _is_guarded(mappings: list[Mapping], index: int) -> bool:
    below, mapping = mappings[index - 1], mappings[index]
    return (
        (below.end, below.permissions) == (mapping.start, "---p")
        and mapping.permissions.startswith("rw")
        and not mapping.inode
        and mapping.end - mapping.start > _THREAD_BLOCK_WITHIN
    )


def _places(start: int, words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return np.arange(start, start + 8 * len(words), 8, dtype=np.uint64)


def main_arena(image: Image, mappings: list[Mapping]) -> Iterator[tuple[int, int]]:
    """It points at chunk headers, which lie in the tail of the block before.

    It has no public symbol, but ends in empty bins, each two pointers to 16 bytes before itself.
    """
    for mapping in mappings:
        module = image.modules.find(mapping.start)
        if not (module and mapping.inode and mapping.permissions.startswith("rw")):
            continue
        if module.elf.symbol("__libc_malloc") and module.elf.symbol("malloc_trim"):
            words = image.memory.resident_words(mapping.start, mapping.end)
            before = _places(mapping.start, words)[:-1] - np.uint64(16)
            bins = np.flatnonzero((words[:-1] == before) & (words[1:] == before))
            if len(bins) >= _EMPTY_BINS_TO_RECOGNISE:
                end = mapping.start + 8 * (int(bins[-1]) + 2)
                yield end - 8 * _ARENA_WORDS, end


def glibc_heaps(image: Image, mappings: list[Mapping]) -> Iterator[tuple[int, int]]:
    """Memory that holds nothing but glibc's chunks."""
    shares_the_break = any(
        module.elf.imports(name) for module in image.modules for name in ("sbrk", "brk")
    )
    for mapping in mappings:
        if mapping.path == "[heap]" and not shares_the_break:
            yield mapping.start, mapping.end
        elif mapping.permissions == "rw-p" and not mapping.inode:
            first = -(-mapping.start // _ARENA_HEAP_ALIGNMENT) * _ARENA_HEAP_ALIGNMENT
            for start in range(first, mapping.end, _ARENA_HEAP_ALIGNMENT)[:4096]:
                # A thread arena's heap starts with its arena, the heap before, and two sizes.
                arena, _, size, writable = image.memory.resident_words(start, start + PAGE)[
                    :4
                ].tolist()
                fits = 0 < size <= writable <= min(mapping.end - start, _ARENA_HEAP_ALIGNMENT)
                if fits and writable % PAGE == 0 and arena % _ARENA_HEAP_ALIGNMENT in (32, 48):
                    yield start, start + writable
