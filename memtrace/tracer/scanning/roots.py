"""Which registers are roots, and which memory is not: the dead parts of stacks."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from memtrace.binary.unwind import RuleKind, saved_registers
from memtrace.binary.walk import Frame, Step, step
from memtrace.capture.guard.library import SONAME
from memtrace.capture.image import Image
from memtrace.capture.stacks import Location
from memtrace.capture.unwinding import rule_for
from memtrace.process.keeper.messages import ThreadState
from memtrace.process.mappings import Mapping
from memtrace.process.x86_64 import CALLEE_SAVED, PAGE, RED_ZONE, Registers

_MOST_FRAMES_OF_EXIT = 5
_MOST_FRAMES_WALKED = 256
_MOST_START_UP_FRAMES = 3
_THREAD_BLOCK_WITHIN = 2 * PAGE  # of the top of a thread's stack


class ThreadRoots:
    """What one thread holds: its registers, and its stack from `sp` up."""

    def __init__(self, image: Image, state: ThreadState, exiting: bool) -> None:
        self.thread = state.thread
        self.thread_block = state.registers.fs_base
        self.on_borrowed_stack = exiting and _is_on_borrowed_stack(image, state.registers)
        if exiting:
            self.sp, values = _above_exit(image, state.registers)
            self.values = np.array([*values, self.thread_block], np.uint64)
        else:
            self.sp = state.registers.rsp - RED_ZONE
            self.values = np.frombuffer(bytes(state.registers) + state.vector_registers, np.uint64)


def _is_on_borrowed_stack(image: Image, registers: Registers) -> bool:
    """A coroutine's or a signal's stack may be a local array, with live frames below it."""
    frame = Frame(registers.rip, registers.rsp, registers.rbp % (1 << 64))
    for _ in range(_MOST_FRAMES_WALKED):
        rule = rule_for(image, frame.ip)
        # A coroutine is made to return to the very start of a function.
        if rule == RuleKind.GUESS and rule_for(image, frame.ip + 1) != RuleKind.GUESS:
            return True
        outcome, caller = step(frame, rule, image.memory.word)
        if outcome is not Step.MOVED or caller.sp < frame.sp:
            return outcome is Step.MOVED
        frame = caller
    return False


def _above_exit(image: Image, registers: Registers) -> tuple[int, list[int]]:
    """The frames of `exit` lie over stale data, so go back to its caller's state."""
    frame = Frame(registers.rip, registers.rsp, registers.rbp % (1 << 64))
    values = {name: getattr(registers, name) % (1 << 64) for name in CALLEE_SAVED}

    def leave_frame() -> bool:
        nonlocal frame
        elf, address = image.locate(frame.ip)
        outcome, caller = step(frame, rule_for(image, frame.ip), image.memory.word)
        if elf is None or outcome is not Step.MOVED:
            return False
        frame = caller
        for name, offset in saved_registers(elf, address).items():
            values[name] = image.memory.word(frame.sp + offset) or 0
        return True

    for _ in range(_MOST_FRAMES_OF_EXIT):  # the guard wraps _exit, and is an exit handler
        library = image.locate(frame.ip).elf
        if not (library and library.soname == SONAME and leave_frame()):
            break
    as_they_are = frame.sp, list(values.values())
    for _ in range(_MOST_FRAMES_OF_EXIT):
        location = image.locate(frame.ip)
        if location.elf is not library or not leave_frame():
            break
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
        if not thread.on_borrowed_stack:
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
    places = places_of(start, words)[:-2]
    return int(places[(words[:-2] == places) & (words[2:] == places)].max(initial=0))


def _is_guarded(mappings: list[Mapping], index: int) -> bool:
    below, mapping = mappings[index - 1], mappings[index]
    return (
        (below.end, below.permissions) == (mapping.start, "---p")
        and mapping.permissions.startswith("rw")
        and not mapping.inode
        and mapping.end - mapping.start > _THREAD_BLOCK_WITHIN
    )


def places_of(start: int, words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return np.arange(start, start + 8 * len(words), 8, dtype=np.uint64)
