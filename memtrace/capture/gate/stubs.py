"""Plans the stub that each patched function jumps to. guard/gate/stubs.S has the templates."""

import re
import struct
from collections.abc import Iterator, Sequence
from enum import IntFlag
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.events import Family
from memtrace.binary.allocators import Function, Role
from memtrace.binary.elf import ElfFile
from memtrace.binary.frame_tables import function_index
from memtrace.capture.gate.borrowed_frame import PLAIN_FRAME, BorrowedFrame, find_borrowed_frame
from memtrace.capture.gate.program import GateProgram
from memtrace.capture.gate.prologue import (
    JUMP_BYTES,
    Prologue,
    UnmovableError,
    jump,
    jump_target,
    move_prologue,
)
from memtrace.capture.stacks import Location
from memtrace.errors import MemtraceError
from memtrace.process.mappings import Mapping
from memtrace.process.memory import Memory
from memtrace.process.modules import Module, ModuleMap
from memtrace.process.x86_64 import PAGE

STUB_BYTES, ENTRY_OFFSET = 256, 128
_HOOK_START = struct.Struct("<4Q")  # the twin of struct hook, in two parts
_HOOK_REST = struct.Struct("<QQ6s4bBBBxxx")
_PATCHED_ADDRESS = struct.Struct("<Q")  # ends a stub, so that any later memtrace can unpatch
_TABLE_HEADER, _TABLE_FORMAT = struct.Struct("<4s4xI"), b"\x01\x1b\x03\x3b"
_UNKNOWN_SIZE, _NO_TAG = 64, 255
_OPERATOR = re.compile(r"_Z|(tc|mi)_(heap_alloc_)?(new|delete)")
_ALIGNED = re.compile(r"align|valloc")
# By the positions of the pointer, size and count.
_FAST_PATHS = {
    (None, 0, None): "stub_malloc",
    (None, 1, 0): "stub_calloc",
    (0, 1, None): "stub_realloc",
    (0, None, None): "stub_free",
}


class _Flag(IntFlag):
    OPERATOR = 1
    HIDES_INNER = 2
    LOADER = 4
    ROUNDS_TO_PAGE = 8
    RETURNS_STRING = 16


class Stub(NamedTuple):
    function: str
    address: int  # of the function, in the process
    prologue: Prologue
    template: bytes  # with the hook's second part filled in


class Patch(NamedTuple):
    address: int
    jump: bytes
    original: bytes


class StubGroup(NamedTuple):
    """The stubs of one module, which must lie within a jump's reach of it."""

    start: int
    end: int
    stubs: list[Stub]
    unwind_index: NDArray[np.int64] | None = None  # for a program that lacks .eh_frame_hdr

    @property
    def size(self) -> int:
        table = 0 if self.unwind_index is None else _TABLE_HEADER.size + 4 * self.unwind_index.size
        return -(-(self.table_offset + table) // PAGE) * PAGE

    @property
    def table_offset(self) -> int:
        return (len(self.stubs) + 1) * STUB_BYTES  # an empty stub ends the list

    def reaches(self, place: int) -> bool:
        return max(self.end, place + self.size) - min(self.start, place) < 1 << 31

    def patches(self, place: int) -> Iterator[Patch]:
        for stub, start in zip(self.stubs, count(place, STUB_BYTES), strict=False):
            original = stub.prologue.original[:JUMP_BYTES]
            yield Patch(stub.address, jump(stub.address, start + ENTRY_OFFSET), original)

    def moves(self, place: int) -> dict[int, int]:
        """Where a thread goes on if the patch covers its next instruction."""
        return {
            stub.address + old: start + len(stub.template) + new
            for stub, start in zip(self.stubs, count(place, STUB_BYTES), strict=False)
            for old, new in stub.prologue.offsets.items()
            if old
        }

    def code(self, place: int, program: GateProgram, gate: int) -> bytes:
        in_gate = [gate + program.offset(f"gate_{n}") for n in ("enter", "threads", "filter")]
        code = bytearray()
        for stub in self.stubs:
            resume = place + len(code) + len(stub.template)
            body = _HOOK_START.pack(*in_gate, resume) + stub.template[_HOOK_START.size :]
            body += stub.prologue.at(resume)
            code += body.ljust(STUB_BYTES - _PATCHED_ADDRESS.size, b"\xcc")
            code += _PATCHED_ADDRESS.pack(stub.address)
        code += bytes(STUB_BYTES)
        if self.unwind_index is not None:
            entries = self.unwind_index.T - (place + self.table_offset)
            code += _TABLE_HEADER.pack(_TABLE_FORMAT, len(entries))
            code += entries.astype("<i4").tobytes()
        return bytes(code)


def find_patches(memory: Memory, stubs: Mapping) -> Iterator[tuple[int, bytes]]:
    """The jumps that still lead to the stubs of an earlier memtrace, with their addresses."""
    for start in range(stubs.start, stubs.end, STUB_BYTES):
        if not (address := memory.word(start + STUB_BYTES - _PATCHED_ADDRESS.size)):
            return
        code = memory.read(address, JUMP_BYTES)
        if jump_target(address, code) == start + ENTRY_OFFSET:
            yield address, code


class Planner:
    def __init__(self, program: GateProgram, modules: ModuleMap, records_all: bool) -> None:
        self.functions: list[Function] = []  # a hook's tag is its index here
        self.borrowed_frames: set[Location] = set()
        self._files: list[ElfFile] = []
        self.groups: dict[Module, StubGroup] = {}
        self.program, self._modules, self._records_all = program, modules, records_all

    def add_allocator(self, module: Module, functions: Sequence[Function]) -> None:
        for function in functions:
            flags = _flags(function)
            shape = function.pointer_argument, function.size_argument, function.count_argument
            if self._records_all:
                template = "stub_record"
            elif function.returns_string:  # its size is not known in time for a draw
                continue
            elif flags & _Flag.HIDES_INNER or function.result_argument is not None:
                template = "stub_always"
            else:
                template = _FAST_PATHS.get(shape, "stub_always")
            # Some builds let a new-handler's exception out of the nothrow forms too.
            throws = function.throws or (flags & _Flag.OPERATOR and function.role is not Role.FREE)
            throws = throws or function.family is Family.POOL
            frame = self._borrow_frame(module, function) if throws else PLAIN_FRAME
            try:
                self._add(module, function, template, flags, frame)
            except UnmovableError as error:
                raise MemtraceError(
                    f"{function.name} in {module.elf.path} {error}, so it cannot be patched "
                    "safely; use plain `memtrace attach`"
                ) from None

    def add_loader(self, module: Module, address: int, size: int) -> None:
        """Raises UnmovableError."""
        function = Function("_dl_debug_state", address, size, Role.FREE)
        self._add(module, function, "stub_always", _Flag.LOADER, PLAIN_FRAME)

    def add_unwind_table(self, module: Module) -> None:
        """Like a stub, it reaches only what is near."""
        group = self.groups.get(module, StubGroup(module.start, module.end, []))
        self.groups[module] = group._replace(unwind_index=function_index(module.elf) + module.bias)

    def function_name(self, tag: int | None) -> str | None:
        if tag is None or tag >= min(len(self.functions), _NO_TAG):
            return None
        return self.functions[tag].name

    def function_at(self, location: Location) -> Function | None:
        for function, elf in zip(self.functions, self._files, strict=True):
            if elf is location.elf and 0 <= location.address - function.address < function.size:
                return function
        return None

    def _add(
        self, module: Module, function: Function, name: str, flags: _Flag, frame: BorrowedFrame
    ) -> None:
        size, address = function.size or _UNKNOWN_SIZE, module.bias + function.address
        prologue = move_prologue(module.elf.read(function.address, size + 32), address, size)
        positions = (
            function.pointer_argument,
            None if function.role is Role.FREE else function.size_argument,
            function.count_argument,
            function.result_argument,
        )
        template = bytearray(self.program.code(name))
        _HOOK_REST.pack_into(
            template,
            _HOOK_START.size,
            *frame,
            *(-1 if position is None else position for position in positions),
            *(function.family, min(len(self.functions), _NO_TAG), flags),
        )
        self.functions.append(function)
        self._files.append(module.elf)
        group = self.groups.setdefault(module, StubGroup(module.start, module.end, []))
        group.stubs.append(Stub(function.name, address, prologue, bytes(template)))

    def _borrow_frame(self, own: Module, function: Function) -> BorrowedFrame:
        """Only from a module that stays loaded for as long as the allocator does."""
        libc = [module for module in self._modules if module.elf.soname == "libc.so.6"]
        for module in (*libc[:1], own):
            if frame := find_borrowed_frame(module.elf):
                self.borrowed_frames.add(Location(module.elf, frame.return_address - 1))
                return frame._replace(return_address=module.bias + frame.return_address)
        if function.family is Family.POOL and not own.elf.section(".gcc_except_table"):
            return PLAIN_FRAME
        raise MemtraceError(
            f"an exception from {function.name} in {own.elf.path} could not pass the gate; "
            "use plain `memtrace attach`"
        )


def _flags(function: Function) -> _Flag:
    flags = _Flag.ROUNDS_TO_PAGE if function.rounds_to_page else _Flag(0)
    if function.returns_string:
        flags |= _Flag.RETURNS_STRING
    if _OPERATOR.match(function.name) and function.role is not Role.RESIZE:
        flags |= _Flag.OPERATOR
    if _ALIGNED.search(function.name) and function.role is not Role.FREE:
        flags |= _Flag.HIDES_INNER
    return flags
