"""Puts the gate into a stopped process, and takes the patches out again. This runs in the keeper.

The process is correct after every single step, since the keeper may be killed after any. The gate
and the stubs are never unmapped: a thread may be inside them, or inside a call that they made.
"""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import NamedTuple

from memtrace.capture.gate import seccomp
from memtrace.capture.gate.contexts import Context, find_contexts
from memtrace.capture.gate.program import RING_NAME, STUBS_NAME, GateProgram, named
from memtrace.capture.gate.prologue import JUMP_BYTES, jump_target
from memtrace.capture.gate.remote import MEMFD_FLAGS, Remote, RemoteCode, borrow, choose_thread
from memtrace.capture.gate.stubs import Patch, StubGroup
from memtrace.capture.ring.layout import SIZE_SEALS
from memtrace.errors import MemtraceError
from memtrace.process import ptrace
from memtrace.process.mappings import Mapping, read_mappings
from memtrace.process.memory import Memory
from memtrace.process.x86_64 import CODE_SEGMENT_64, PAGE, Registers, Syscall

_CODE, _DATA = mmap.PROT_READ | mmap.PROT_EXEC, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MAP_STACK = 0x20000  # which also keeps huge pages out of the sparse state
_NEW_PRIVATE = mmap.MAP_PRIVATE | 0x100000  # MAP_FIXED_NOREPLACE
_MADV_WIPEONFORK = 18
_LOWEST_ADDRESS = 1 << 16
_ANY_ADDRESS = 0x7F0000000000

_lent: list[int] = []  # descriptors that memtrace opens through /proc after a call


class Plan(NamedTuple):
    program: GateProgram
    groups: list[StubGroup]
    ring_bytes: int
    own_calls: tuple[tuple[int, ...], ...]  # the system calls that the gate makes as it runs

    @property
    def size(self) -> int:
        return self.program.offset("gate_ring") + self.ring_bytes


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
    while _lent:
        os.close(_lent.pop())
    with closing(Memory(pid)) as memory:
        return _Installer(threads, pid, plan, memory).install(may_add_copy)


def remove(_: list[int], pid: int, patches: list[Patch]) -> None:
    with closing(Memory(pid)) as memory:
        for patch in patches:
            if memory.read(patch.address, JUMP_BYTES) == patch.jump:  # it may have been unloaded
                memory.write(patch.address, patch.original)


class _Rehearsal:
    """Stands in for the thread, so that a refusal comes before any change."""

    def __init__(self, filters: tuple[bytes, ...], ip: int) -> None:
        self._filters, self._ip = filters, ip
        self.call(Syscall.CLOSE, -1)
        self.call(Syscall.RT_SIGPROCMASK, 2, _ANY_ADDRESS, 0, 8)

    def call(self, number: Syscall, *arguments: int) -> int:
        seccomp.require_allowed(self._filters, number, *arguments, ip=self._ip)
        return arguments[0] or _ANY_ADDRESS

    @contextmanager
    def memfd(self, name: str) -> Iterator[tuple[int, int]]:
        self.call(Syscall.MEMFD_CREATE, _ANY_ADDRESS, MEMFD_FLAGS)
        yield 3, os.memfd_create(name, MEMFD_FLAGS)
        self.call(Syscall.CLOSE, 3)


class _Installer:
    def __init__(self, threads: list[int], pid: int, plan: Plan, memory: Memory) -> None:
        self._plan, self._program, self._memory = plan, plan.program, memory
        self._registers: dict[int, Registers] = {t: ptrace.registers(t) for t in threads}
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
            gate, file = self._map_gate(remote, old_gate)
            places = self._map_stubs(remote, gate)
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
        path = f"/proc/{os.getpid()}/fd/{file}"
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
            rehearsal = _Rehearsal(filters, entry)
            self._map_gate(rehearsal, old_gate)
            _map_file(rehearsal, STUBS_NAME, b"", _ANY_ADDRESS, PAGE, _CODE, _NEW_PRIVATE)
        if self._plan.own_calls:
            for filters in set(map(seccomp.read_filters, self._registers)):
                for number, *arguments in self._plan.own_calls:
                    seccomp.require_allowed(filters, Syscall(number), *arguments, ip=_ANY_ADDRESS)

    def _map_gate(self, remote: Remote | _Rehearsal, old: int | None) -> tuple[int, int]:
        """Returns the gate's address, and our descriptor of the file that memtrace needs."""
        program, ring_bytes = self._program, self._plan.ring_bytes
        state, ring = program.offset("gate_state"), program.offset("gate_ring")
        # The first mapping covers everything, so that a later memtrace finds all by its name.
        size, flags = (state, _MAP_FIXED) if old else (self._plan.size, 0)
        flags |= mmap.MAP_PRIVATE
        gate = _map_file(remote, program.name, program.file, old or 0, size, _CODE, flags)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_STACK | _MAP_FIXED
        remote.call(Syscall.MMAP, gate + state, ring - state, _DATA, flags, -1, 0)
        wiped = program.offset("gate_wiped_end") - state
        remote.call(Syscall.MADVISE, gate + state, wiped, _MADV_WIPEONFORK)
        if ring_bytes:
            flags = mmap.MAP_SHARED | _MAP_FIXED
            _map_file(remote, RING_NAME, b"", gate + ring, ring_bytes, _DATA, flags)
        return gate, _lent[-1]

    def _map_stubs(self, remote: Remote, gate: int) -> list[int]:
        taken = [*self._mappings, _span(gate, self._plan.size)]
        places = []
        for group in self._plan.groups:
            if not (place := self._same_stubs(group, gate)):
                place = _free_place(sorted(taken), group)
                code = group.code(place, self._program, gate)
                _map_file(remote, STUBS_NAME, code, place, len(code), _CODE, _NEW_PRIVATE)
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


def _map_file(
    remote: Remote | _Rehearsal, name: str, data: bytes, address: int, size: int, *modes: int
) -> int:
    with remote.memfd(name) as (theirs, ours):
        _lent.append(ours)
        os.write(ours, data)
        os.ftruncate(ours, len(data) or size)
        fcntl.fcntl(ours, fcntl.F_ADD_SEALS, SIZE_SEALS | (fcntl.F_SEAL_WRITE if data else 0))
        return remote.call(Syscall.MMAP, address, size, *modes, theirs, 0)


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
