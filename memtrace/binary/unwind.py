"""Turns a file's call frame information into the packed rules of bpf/walk.h."""

from bisect import bisect_right
from operator import itemgetter
from typing import Any

from memtrace.binary.elf import ElfFile, per_file
from memtrace.binary.frame_tables import Entry, entry_at
from memtrace.binary.walk import RuleKind, pack_rule

__all__ = ["RuleKind", "rule_at", "saved_registers"]

# DWARF's register numbers and operators.
_BP, _SP, _RETURN_ADDRESS = 6, 7, 16
_CALLEE_SAVED = {3: "rbx", _BP: "rbp", 12: "r12", 13: "r13", 14: "r14", 15: "r15"}
_OP_DEREF, _OP_LIT0, _OP_FROM_BP = 0x06, 0x30, 0x76
# rsp + 8, and 8 more once an entry has pushed its number: a literal stands between these two.
_PLT_BEFORE, _PLT_AFTER = [0x77, 8, 0x80, 0, 0x3F, 0x1A], [0x2A, 0x33, 0x24, 0x22]
_SIGRETURN = bytes.fromhex("48c7c00f000000 0f05")  # mov $15, %rax; syscall


@per_file
def rule_at(elf: ElfFile, address: int) -> int:
    """The rule for the instruction that holds `address`: a return address less one."""
    entry = entry_at(elf, address)
    # musl's signal trampoline has no entry of its own.
    if (entry and entry.is_signal_frame) or elf.read(address + 1, len(_SIGRETURN)) == _SIGRETURN:
        return RuleKind.SIGNAL
    row = _row_at(entry, address)
    if row:
        return _rule_for(row, address)
    from memtrace.binary.epilogue import infer_rule  # the decoder is slow to load

    return infer_rule(elf, address + 1)


def saved_registers(elf: ElfFile, address: int) -> dict[str, int]:
    """Where the caller's registers are kept, as offsets from the frame address."""
    row = _row_at(entry_at(elf, address), address)
    return {
        name: row[number].arg
        for number, name in _CALLEE_SAVED.items()
        if number in row and row[number].type == "OFFSET"
    }


def _row_at(entry: Entry | None, address: int) -> dict[Any, Any]:
    after = bisect_right(entry.rows, address, key=itemgetter("pc")) if entry else 0
    return entry.rows[after - 1] if entry and after else {}


def _rule_for(row: dict[Any, Any], address: int) -> int:
    cfa, bp, returns = row["cfa"], row.get(_BP), row.get(_RETURN_ADDRESS)
    if returns is None or returns.type == "UNDEFINED":
        return RuleKind.OUTERMOST
    if (returns.type, returns.arg) != ("OFFSET", -8):
        return RuleKind.UNSUPPORTED
    if cfa.expr:
        return _expression_rule(list(cfa.expr), address)
    if cfa.reg not in (_SP, _BP) or cfa.offset is None:
        # ld.so's lazy binding keeps the frame address in rbx, which the walk does not follow.
        return RuleKind.UNSUPPORTED
    kind = RuleKind.FROM_SP if cfa.reg == _SP else RuleKind.FROM_BP
    return pack_rule(kind, cfa.offset, -bp.arg if bp and bp.type == "OFFSET" else 0)


def _expression_rule(code: list[int], address: int) -> int:
    if code[:6] == _PLT_BEFORE and code[7:] == _PLT_AFTER:
        return pack_rule(RuleKind.FROM_SP, 16 if address & 15 >= code[6] - _OP_LIT0 else 8)
    digits = code[1:-1]
    if code[0] == _OP_FROM_BP and code[-1] == _OP_DEREF and _is_negative_leb128(digits):
        value = sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits))
        return pack_rule(RuleKind.REALIGNED, (1 << 7 * len(digits)) - value)
    return RuleKind.UNSUPPORTED


def _is_negative_leb128(digits: list[int]) -> bool:
    return bool(digits) and digits[-1] >> 6 == 1 and all(digit & 0x80 for digit in digits[:-1])
