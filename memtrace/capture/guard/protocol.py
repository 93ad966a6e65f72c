"""What the guard's notes and records mean: the twin of guard/guard.h."""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Literal, NamedTuple

from memtrace.analysis.faults import NO_SITE, Fault
from memtrace.capture.ring.layout import NOTE_OWN
from memtrace.report.model import Kind

_ENTRIES = (
    *(None, "malloc", "calloc", "realloc", "reallocarray", "memalign", "posix_memalign"),
    *("aligned_alloc", "valloc", "pvalloc", "free", "_Znwm", "_Znam", "_ZdlPv", "_ZdaPv"),
)


def entry_name(tag: int | None) -> str | None:
    """The function that was called, from a stack's tag."""
    return _ENTRIES[tag] if tag and tag < len(_ENTRIES) else None


class NoteKind(IntEnum):
    FAULT = NOTE_OWN  # the payload is a GuardFault
    REMARK = NOTE_OWN + 1  # `first` is a Remark
    FORK = NOTE_OWN + 2
    EXEC = NOTE_OWN + 3  # a pid, a time before it runs a new program, and that program's path
    EXEC_FAILED = NOTE_OWN + 4  # `first` is that pid
    EXIT = NOTE_OWN + 5  # the heap was checked; `first` is the status, the payload EXIT_REGISTERS
    UNLOADING = NOTE_OWN + 6  # dlclose waits until this is read


class Remark(IntEnum):
    OWN_MALLOC = 0
    UNFENCED = 1
    UNGUARDED_SHELL = 2


EXIT_REGISTERS = ("rip", "rsp", "rbp", "rbx", "r12", "r13", "r14", "r15", "fs_base")

FAULT = struct.Struct("5Q5I3Bx")
_KINDS: dict[int, Kind] = {
    0: "overflow",
    1: "underflow",
    2: "use-after-free",
    3: "double-free",
    4: "invalid-free",
    5: "mismatched-free",
    6: "limit",
    7: "limit",
}
_NOTES = {
    6: "the request is above max-allocation={}",
    7: "the live heap went above heap-limit={}",
}
_ACCESSES: dict[int, Literal["read", "write"]] = {1: "read", 2: "write"}
_AT_ACCESS = 4


def trampled(what: str) -> Fault:
    return Fault(kind="overflow", access="write", note=f"a stray write overwrote {what}")


class GuardFault(NamedTuple):
    address: int
    block: int
    size: int
    limit: int
    time: int
    allocated: int
    freed: int
    detected: int
    thread: int
    occurrences: int
    kind: int
    access: int
    printed: int

    def as_fault(self, site: Callable[[int], int]) -> Fault:
        fault = Fault(kind=_KINDS[self.kind]) if self.kind in _KINDS else trampled(RECORDS)
        stacks = self.allocated, self.freed, self.detected
        fault.allocated, fault.freed, fault.detected = (site(n) if n else NO_SITE for n in stacks)
        fault.thread, fault.time, fault.count = self.thread, self.time, self.occurrences
        if self.kind in _NOTES:
            fault.block_size, fault.note = self.size, _NOTES[self.kind].format(self.limit)
        elif self.kind in _KINDS:
            fault.address = self.address
            fault.access = _ACCESSES.get(self.access & ~_AT_ACCESS)
            fault.at_access = bool(self.access & _AT_ACCESS)
        if self.block:
            fault.block_size, fault.offset = self.size, self.address - self.block
        return fault


RECORDS = "the guard's records"
RING = "the ring that the guard shares with memtrace"
