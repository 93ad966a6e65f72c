"""The Python twins of the structures in bpf/."""

import struct
from enum import IntEnum, IntFlag

import numpy as np

from memtrace.analysis.events import Family
from memtrace.binary.allocators import Function, Role

RULE_WAYS, RULE_BUCKET_BITS, SENT_STACK_BITS = 4, 16, 18
_WORD = (1 << 64) - 1

SLOT = np.dtype(
    [
        *((name, "u8") for name in ("seed", "lost", "lost_told", "loader_state")),
        *(("process", "u4"), ("flags", "u2"), ("generation", "u2")),
    ]
)
RECORD_HEAD = struct.Struct("Q4H")  # id, type, slot, function, count
STACK_FRAMES = struct.Struct("6Q")  # where the walk stands; the hijacked call
PAGE_ADDRESS = struct.Struct("Q")


class Map(IntEnum):
    EVENTS = 1
    STACKS = 2
    SLOTS = 3
    THREADS = 4
    BLANK_THREAD = 5
    RULES = 6
    SENT_STACKS = 7


class SlotFlag(IntFlag):
    ENABLED = 1
    PATIENT = 2
    HOLDS_FREES = 4


class RecordType(IntEnum):
    STACK = 0
    CUT_STACK = 1
    UNFINISHED_STACK = 2
    PAGE = 3


class Place(IntEnum):
    AT_ENTRY = 0
    AFTER_RETURN = 1
    AT_RET_INSTRUCTION = 2


_ROLES = {Role.ALLOCATE: 0, Role.FREE: 1, Role.RESIZE: 2}
LOADER_COOKIE = 3 << 42


def slot_cookie(slot: int, generation: int) -> int:
    return slot | generation << 16


def return_cookie(place: Place) -> int:
    return place << 40


def awaits_return(function: Function) -> bool:
    """A function that allocates and has a pointer argument is a marker: it is given the block."""
    if function.role is Role.ALLOCATE:
        return function.pointer_argument is None
    return function.role is Role.RESIZE or function.wraps


def entry_cookie(function: Function, number: int) -> int:
    arguments = (
        function.pointer_argument,
        function.size_argument,
        function.count_argument,
        function.result_argument,
    )
    fields = [
        *((number, 16), (Place.AT_ENTRY, 2), (_ROLES[function.role], 2)),
        (Family(function.family), 3),
        *((0 if index is None else index + 1, 3) for index in arguments),
        *((awaits_return(function), 1), (function.throws, 1), (function.rounds_to_page, 1)),
        (function.returns_string, 1),
    ]
    cookie, shift = 0, 24
    for value, bits in fields:
        cookie |= value << shift
        shift += bits
    return cookie


def rule_key(seed: int, return_address: int) -> int:
    product = (seed ^ return_address) * 0x9E3779B97F4A7C15 & _WORD
    return product ^ product >> 32
