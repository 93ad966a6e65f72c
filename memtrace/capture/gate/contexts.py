"""Every place at which a stopped thread will go on: where it is, and where handlers return to."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from memtrace.process import ptrace
from memtrace.process.mappings import Mapping
from memtrace.process.memory import Memory
from memtrace.process.x86_64 import Registers

# In a signal frame, rsp, rip and the flags are followed by cs, gs, fs and ss, which never vary.
_SEGMENTS = struct.pack("<4H", 0x33, 0, 0, 0x2B)
_BEFORE_SEGMENTS = struct.Struct("<QQ8x")
_MOST_STACK_TO_SEARCH = 1 << 20


class Context(NamedTuple):
    thread: int
    ip: int
    saved_at: int | None  # in a signal frame, which may be a stale one

    def move(self, ip: int, memory: Memory) -> None:
        if self.saved_at:
            memory.write(self.saved_at, struct.pack("<Q", ip))
        else:
            registers = ptrace.registers(self.thread)
            registers.rip = ip
            ptrace.set_registers(self.thread, registers)


def find_contexts(
    registers: dict[int, Registers], mappings: list[Mapping], memory: Memory
) -> Iterator[Context]:
    for thread, values in registers.items():
        yield Context(thread, values.rip, None)
        searched: list[range] = []
        stack_pointers = [values.rsp]  # a handler may run on another stack than what it interrupted
        while stack_pointers and len(searched) < 8:
            sp = stack_pointers.pop()
            after = bisect_right(mappings, sp, key=attrgetter("start"))
            if not after or any(sp in span for span in searched):
                continue
            end = min(mappings[after - 1].end, sp + _MOST_STACK_TO_SEARCH)
            if sp < values.fs_base < end:  # a thread's stack ends at its control block
                end = values.fs_base
            searched.append(range(sp, end))
            stack, found = memory.read(sp, max(end - sp, 0)), _BEFORE_SEGMENTS.size - 1
            while (found := stack.find(_SEGMENTS, found + 1)) > 0:
                outer_sp, ip = _BEFORE_SEGMENTS.unpack_from(stack, found - _BEFORE_SEGMENTS.size)
                stack_pointers.append(outer_sp)
                yield Context(thread, ip, sp + found - 16)
