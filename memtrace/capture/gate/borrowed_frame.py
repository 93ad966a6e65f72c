"""Finds a place in a library through which a function can return to the gate or throw past it.

guard/gate/entry.S explains the use.
"""

import re
from typing import NamedTuple

from memtrace.binary.elf import PF_X, ElfFile, per_file
from memtrace.binary.frame_tables import entry_at
from memtrace.binary.unwind import RuleKind, rule_at, saved_registers
from memtrace.binary.walk import pack_rule
from memtrace.process.x86_64 import CALLEE_SAVED

_CALL_RBX = re.compile(b"\xff\xd3")
_MOST_CODE_TO_SEARCH = 16 << 20
# The gate's frame must fit, and its nested calls must stay near (is_just_below in gate.h).
_OWN_BYTES, _MOST_BYTES = 112, 512
_SLOT_OFFSETS = list(range(-56, -8, 8))


class BorrowedFrame(NamedTuple):
    return_address: int
    extra_bytes: int
    slots: bytes  # where each callee-saved register goes


PLAIN_FRAME = BorrowedFrame(0, 0, bytes([0, 5, 1, 2, 3, 4]))  # only rbp is saved, as is usual


@per_file
def find_borrowed_frame(elf: ElfFile) -> BorrowedFrame | None:
    for load in elf.loads:
        code = elf.read(load.address, _MOST_CODE_TO_SEARCH) if load.flags & PF_X else b""
        for match in _CALL_RBX.finditer(code):
            if frame := _frame_at(elf, load.address + match.start()):
                return frame
    return None


def _frame_at(elf: ElfFile, address: int) -> BorrowedFrame | None:
    entry, saved = entry_at(elf, address - 1), saved_registers(elf, address - 1)
    if not entry or not entry.is_plain or sorted(saved.values()) != _SLOT_OFFSETS:
        return None
    rule, slots = rule_at(elf, address - 1), [_SLOT_OFFSETS.index(saved[r]) for r in CALLEE_SAVED]
    extras = {
        pack_rule(RuleKind.FROM_SP, size, -saved["rbp"]): size - _OWN_BYTES
        for size in range(_OWN_BYTES, _MOST_BYTES, 16)
    } | {pack_rule(RuleKind.FROM_BP, 16, 16): 0}
    return BorrowedFrame(address, extras[rule], bytes(slots)) if rule in extras else None
