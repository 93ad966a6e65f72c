"""The source of `memtrace attach --inject`: the gate writes every call to a shared ring."""

import mmap
import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum

import numpy as np

from memtrace.analysis.events import Events, loss_event
from memtrace.binary.allocators import CustomAllocator
from memtrace.binary.elf import PT_GNU_EH_FRAME
from memtrace.capture.gate.headroom import spare_memory
from memtrace.capture.gate.install import Plan
from memtrace.capture.gate.integrity import require_unchanged
from memtrace.capture.gate.libraries import Libraries
from memtrace.capture.gate.program import load_program
from memtrace.capture.gate.prologue import UnmovableError
from memtrace.capture.gate.session import Gate, plan_stubs, refusals
from memtrace.capture.gate.stubs import Planner
from memtrace.capture.image import Image
from memtrace.capture.ring import layout
from memtrace.capture.ring.reader import Note, RingReader
from memtrace.capture.source import Source
from memtrace.capture.stacks import RawStack
from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.keeper.client import Keeper
from memtrace.process.mappings import read_mappings
from memtrace.process.x86_64 import Syscall

_LONGEST_LANE = 1 << 20
_NOTE_LIBRARY = layout.NOTE_OWN
_OWN_CALLS = ((Syscall.RT_SIGPROCMASK, -1, 1 << 46, 0, 8), (Syscall.CLOCK_GETTIME, 1, 1 << 46))
_THREAD_WORDS, _MISSED_WORD = 16, 2  # in struct thread
_WAIT_FOR_CALLS = 1.0
_CONTROL_BLOCK_BYTES = 1024


class _State(IntEnum):
    OFF = 0
    WARMING = 1
    ON = 2


class InjectSource(Source):
    name = "gate"
    unchecked = ("out-of-bounds access", "use after free", "mismatched free")
    drain_when_idle = 0.005
    drain_when_busy = 0.001

    def __init__(self, keeper: Keeper, custom: Sequence[CustomAllocator], depth: int) -> None:
        self._keeper, self._custom, self._depth = keeper, tuple(custom), depth
        self._program = load_program("recorder")
        self._recorders: dict[int, _Recorder] = {}

    def begin(self, image: Image) -> None:
        parent = self._recorders.get(image.parent.pid) if image.parent else None
        if image.origin != "fork" or (parent and parent.gate.image is not image.parent):
            parent = None
        with refusals():
            planner = parent.gate.planner if parent else self._plan(image)
            sizes = layout.ring_bytes(self._lane_for(image)), layout.ring_bytes(_LONGEST_LANE)
            plan = Plan(planner.program, list(planner.groups.values()), *sizes, _OWN_CALLS)
            gate, file = Gate.install(self._keeper, image, planner, plan)
            try:
                settings = parent.settings if parent else _settings(gate, self._depth)
                recorder = _Recorder(gate, file, settings)
            finally:
                os.close(file)
        self._recorders[image.pid] = recorder
        gate.write("gate_filter", _State.ON)

    def drain(self) -> Iterator[tuple[Image, Events]]:
        for recorder in list(self._recorders.values()):
            for events in recorder.drain():
                yield recorder.gate.image, events

    def end(self, image: Image, running: bool) -> None:
        if recorder := self._recorders.pop(image.pid, None):
            recorder.gate.write("gate_filter", _State.OFF)
            recorder.gate.end(running, list(self._recorders))
            recorder.give_back_ring()

    def _lane_for(self, image: Image) -> int:
        """The more processes there are, the smaller a share of the spare memory each gets."""
        share = spare_memory(image.pid) // (2 + 2 * len(self._recorders))
        lanes = [n for n in layout.LONGEST_LANES if layout.ring_bytes(n) <= share]
        if not lanes:
            raise MemtraceError("it has no memory to spare for the ring; leave out --inject")
        return min(lanes[-1], _LONGEST_LANE if image.parent is None else _LONGEST_LANE // 4)

    def _plan(self, image: Image) -> Planner:
        planner = plan_stubs(self._keeper, image, self._program, True, self._custom)
        loader = image.loader or image.executable
        if loader and (hook := loader.elf.symbol("_dl_debug_state")):
            require_unchanged(image, loader, hook)
            with suppress(UnmovableError):  # then only stacks through later libraries suffer
                planner.add_loader(loader, hook.address, hook.size)
        if image.executable and not image.executable.elf.segment(PT_GNU_EH_FRAME):
            planner.add_unwind_table(image.executable)
        return planner


class _Recorder:
    def __init__(self, gate: Gate, file: int, settings: tuple[int, ...]) -> None:
        self.gate, self.settings = gate, settings
        self._ring = layout.Ring(file)
        self._ring.words[layout.MAGIC_WORD] = layout.MAGIC  # the gate does at its first event
        self._libraries = Libraries(gate.image)
        self._reader = RingReader(self._ring, self._define_site)
        self._missed = 0
        self._warming: Iterator[bool] = iter(())
        gate.write("gate_settings", self._ring.longest_lane, *settings)

    def drain(self) -> Iterator[Events]:
        yield from self._read()
        state = self.gate.read("gate_filter")
        if state in (None, _State.ON) or self._reader.damaged:
            return
        if state == _State.OFF:
            self._warming = self._warm_up()
        is_warm = not next(self._warming, False)
        if is_warm:
            yield from self._read()  # all from before must precede the loss
            self.gate.image.refresh_modules()
            self._libraries = Libraries(self.gate.image)
        before, self._missed = self._missed, self._count_missed()
        if is_warm:
            self.gate.write("gate_filter", _State.ON)
        yield loss_event(max(self._missed - before, 0))

    def _warm_up(self) -> Iterator[bool]:
        """Lets the calls end that went past the gate: their blocks would seem freed twice."""
        self.gate.write("gate_filter", _State.WARMING)
        deadline = time.monotonic() + _WAIT_FOR_CALLS
        for _ in procfs.calls_in_flight(self.gate.image.pid):
            if time.monotonic() > deadline:
                return
            yield True

    def give_back_ring(self) -> None:
        """The mapping has to stay in the target, but its pages need not."""
        mapping = self._ring.words.obj
        assert isinstance(mapping, mmap.mmap)
        mapping.madvise(mmap.MADV_REMOVE)
        del self._reader  # it points back at us, and the cycle would keep the ring's descriptor

    def _read(self) -> Iterator[Events]:
        was_damaged = self._reader.damaged
        for item in self._reader.read():
            if not isinstance(item, Note):
                yield item
            elif item.kind == _NOTE_LIBRARY:
                self._libraries.add(item.first, item.second, item.payload)
        if self._reader.damaged and not was_damaged:
            self.gate.image.gaps.append("it wrote over the ring, so recording stopped")

    def _count_missed(self) -> int:
        data = self.gate.read_bytes("gate_threads")
        return int(np.frombuffer(data, np.uint64)[_MISSED_WORD::_THREAD_WORDS].sum()) % (1 << 48)

    def _define_site(self, addresses: tuple[int, ...], cut: bool, tag: int | None) -> int:
        name = self.gate.planner.function_name(tag)
        stack = RawStack(tuple(map(self._libraries.locate, addresses)), cut, name)
        return self.gate.image.stacks.site(self.gate.without_own_frames(stack))


def _settings(gate: Gate, depth: int) -> tuple[int, ...]:
    """The twin of struct settings in recorder.c, after its first field."""
    image = gate.image
    stacks = [mapping for mapping in read_mappings(image.pid) if mapping.path == "[stack]"]
    return (
        *(layout.ticks_agree(), depth, _thread_id_offset(gate)),
        gate.installed.thread_pointers.get(image.pid, 0),
        stacks[0].end - 1 if stacks else 0,
        *_program_and_table(gate),
        _loader_list(image),
    )


def _program_and_table(gate: Gate) -> tuple[int, int, int]:
    if not (program := gate.image.executable):
        return 0, 0, 0
    if segment := program.elf.segment(PT_GNU_EH_FRAME):
        return program.start, program.end, program.bias + segment.address
    place = gate.installed.places[list(gate.planner.groups).index(program)]
    return program.start, program.end, place + gate.planner.groups[program].table_offset


def _thread_id_offset(gate: Gate) -> int:
    """Each C library keeps a thread's id somewhere in its control block."""
    for thread, pointer in gate.installed.thread_pointers.items():
        if ids := procfs.status(thread).get("NSpid", "").split():
            block = gate.image.memory.read(pointer, _CONTROL_BLOCK_BYTES)
            words = struct.unpack_from(f"<{len(block) // 4}I", block)
            if int(ids[-1]) in words:
                return 4 * words.index(int(ids[-1]))
    return 0


def _loader_list(image: Image) -> int:
    """The address of struct r_debug, or 0."""
    if not (loader := image.loader or image.executable):
        return 0
    if symbol := loader.elf.symbol("_r_debug"):
        return loader.bias + symbol.address
    pointer = loader.elf.symbol("_dl_debug_addr")  # musl's
    return (pointer and image.memory.word(loader.bias + pointer.address)) or 0
