"""Puts the gate into a stopped process, and takes the patches out again. This runs in the keeper.

The process is correct after every single step, since the keeper may be killed after any. The gate
and the stubs are never unmapped: a thread may be inside them, or inside a call that they made.
"""

from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from memtrace.capture.gate import seccomp
from memtrace.capture.gate.contexts import Context, find_contexts
from memtrace.capture.gate.mapper import (
    ANY_ADDRESS,
    ANYWHERE,
    BESIDE_OTHERS,
    REPLACING,
    Mapper,
    Rehearsal,
)
from memtrace.capture.gate.program import RING_NAME, STUBS_NAME, GateProgram, named
from memtrace.capture.gate.prologue import JUMP_BYTES, jump_target
from memtrace.capture.gate.remote import RemoteCode, borrow, choose_thread
from memtrace.capture.gate.stubs import Patch, StubGroup
from memtrace.errors import MemtraceError
from memtrace.process import procfs, ptrace
from memtrace.process.mappings import Mapping, read_mappings
from memtrace.process.memory import Memory
from memtrace.process.x86_64 import CODE_SEGMENT_64, PAGE, Registers, Syscall

_LOWEST_ADDRESS = 1 << 16


class Plan(NamedTuple):
    program: GateProgram
    groups: list[StubGroup]
    ring_bytes: int = 0
    ring_room: int = 0  # for the largest ring, since a later memtrace uses the same addresses
    own_calls: tuple[tuple[int, ...], ...] = ()  # the system calls that the gate makes as it runs

    @property
    def size(self) -> int:
        return self.program.offset("gate_ring") + self.ring_room


class Installed(NamedTuple):
    gate: int
    end: int
    places: list[int]  # of the plan's groups
    patches: list[Patch]
    file: str  # the ring if there is one, or else the gate's code; valid until the next install
    thread_pointers: dict[int, int]


class GateInUseError(Exception):
    """A thread is inside the old gate, whose state therefore cannot be reset yet."""


def install(threads: list[int], pid: int, plan: Plan, may_add_copy: bool) -> Installed:
    """The gate is left idle: its state is all zeros."""
    with closing(Memory(pid)) as memory:
        return _Installer(threads, pid, plan, memory).install(may_add_copy)


def remove(_: list[int], pid: int, patches: list[Patch]) -> None:
    with closing(Memory(pid)) as memory:
        for patch in patches:
            if memory.read(patch.address, JUMP_BYTES) == patch.jump:  # it may have been unloaded
                memory.write(patch.address, patch.original)


class _Installer:
    def __init__(self, threads: list[int], pid: int, plan: Plan, memory: Memory) -> None:
        self._plan, self._program, self._memory = plan, plan.program, memory
        self._registers: dict[int, Registers] = {t: ptrace.registers(t) for t in threads}
        self._locks_memory = procfs.kilobytes(threads[0], "VmLck") > 0
        self._mappings = read_mappings(pid, threads[0])
        self._contexts: list[Context] = list(find_contexts(self._registers, self._mappings, memory))

    def install(self, may_add_copy: bool) -> Installed:
        if any(r.cs != CODE_SEGMENT_64 or not r.fs_base for r in self._registers.values()):
            raise MemtraceError("one of its threads has no 64-bit thread pointer")
        self._require_planned_code()
        old_gate, offset = self._reusable_gate(may_add_copy), self._program.offset
        code = RemoteCode(self._program.code("remote"), offset("remote_call") - offset("remote"))
        thread, entry = choose_thread(self._registers), self._spare_code(len(code.code))
        self._rehearse(thread, entry, old_gate)

        with borrow(thread, self._memory, entry, code) as remote:
            mapper = Mapper(remote, self._locks_memory)
            gate, path = self._map_gate(mapper, old_gate), mapper.last_file
            places = self._map_stubs(mapper, gate)
        patches: list[Patch] = []
        moves: dict[int, int] = {}
        for group, place in zip(self._plan.groups, places, strict=True):
            patches += group.patches(place)
            moves |= group.moves(place)
        for context in self._contexts:
            if context.ip in moves:
                context.move(moves[context.ip], self._memory)
        for patch in patches:
            self._memory.write(patch.address, patch.jump)
        pointers = {thread: values.fs_base for thread, values in self._registers.items()}
        return Installed(gate, gate + self._plan.size, places, patches, path, pointers)

    def _reusable_gate(self, may_add_copy: bool) -> int | None:
        old = named(self._mappings, self._program.name)
        for gate in old:
            if not any(gate.start <= context.ip < gate.end for context in self._contexts):
                return gate.start
        if old and not may_add_copy:
            raise GateInUseError
        return None

    def _require_planned_code(self) -> None:
        """A forked child has its parent's patches, which is as good as the original."""
        stubs = named(self._mappings, STUBS_NAME)
        for stub in (stub for group in self._plan.groups for stub in group.stubs):
            original = stub.prologue.original
            found = self._memory.read(stub.address, len(original))
            target = jump_target(stub.address, found) or 0
            if found != original and not any(old.start <= target < old.end for old in stubs):
                raise MemtraceError(f"its {stub.function} changed while memtrace attached")

    def _spare_code(self, size: int) -> int:
        """The vDSO ends with its section headers and padding, which no program uses."""
        for mapping in self._mappings:
            if mapping.path == "[vdso]":
                return mapping.end - size
        raise MemtraceError("it has no vDSO, through which the gate is installed")

    def _rehearse(self, thread: int, entry: int, old_gate: int | None) -> None:
        for group in self._plan.groups:
            _free_place(self._mappings, group)
        if filters := seccomp.read_filters(thread):
            mapper = Mapper(Rehearsal(filters, entry), self._locks_memory)
            self._map_gate(mapper, old_gate)
            mapper.map_code(STUBS_NAME, b"", ANY_ADDRESS, PAGE, BESIDE_OTHERS)
        filters = seccomp.read_filters(*self._registers) if self._plan.own_calls else ()
        for number, *arguments in self._plan.own_calls:
            seccomp.require_allowed(filters, Syscall(number), *arguments, ip=ANY_ADDRESS)

    def _map_gate(self, mapper: Mapper, old: int | None) -> int:
        program, plan = self._program, self._plan
        state, ring = program.offset("gate_state"), program.offset("gate_ring")
        # The first mapping covers everything, so that a later memtrace finds all by its name.
        place = (old, state, REPLACING) if old else (0, plan.size, ANYWHERE)
        gate = mapper.map_code(program.name, program.file, *place)
        mapper.map_zeros(gate + state, ring - state, program.offset("gate_wiped_end") - state)
        if plan.ring_bytes:
            mapper.map_shared(RING_NAME, plan.ring_bytes, gate + ring, plan.ring_room)
        return gate

    def _map_stubs(self, mapper: Mapper, gate: int) -> list[int]:
        taken = [*self._mappings, _span(gate, self._plan.size)]
        places = []
        for group in self._plan.groups:
            if not (place := self._same_stubs(group, gate)):
                place = _free_place(sorted(taken), group)
                code = group.code(place, self._program, gate)
                mapper.map_code(STUBS_NAME, code, place, group.size, BESIDE_OTHERS)
                taken.append(_span(place, group.size))
            places.append(place)
        return places

    def _same_stubs(self, group: StubGroup, gate: int) -> int | None:
        for old in named(self._mappings, STUBS_NAME):
            if group.reaches(old.start):
                code = group.code(old.start, self._program, gate)
                if self._memory.read(old.start, len(code)) == code:
                    return old.start
        return None


def _span(start: int, size: int) -> Mapping:
    return Mapping(start, start + size, "", 0, 0, 0, "")


def _free_place(taken: list[Mapping], group: StubGroup) -> int:
    """At the top of a gap, since the heap grows up into one. The stack grows down."""
    places = [
        below.end if above.path == "[stack]" else above.start - group.size
        for below, above in pairwise([_span(0, _LOWEST_ADDRESS), *taken])
        if above.start - below.end >= group.size
    ]
    if near := [place for place in places if group.reaches(place)]:
        return min(near, key=lambda place: (place > group.start, abs(place - group.start)))
    raise MemtraceError("no address is free within a jump's reach of its allocator")
