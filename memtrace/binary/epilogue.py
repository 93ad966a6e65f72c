"""Infers an unwind rule where there is no table, as in musl, by following the code to its `ret`."""

from typing import NamedTuple

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register

from memtrace.binary.elf import ElfFile
from memtrace.binary.instructions import decode, written_registers
from memtrace.binary.walk import RuleKind, pack_rule

_MOST_INSTRUCTIONS = 2000
_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)


class _Path(NamedTuple):
    ip: int
    popped: int = 0  # how far rsp has risen since the return address
    bp_slot: int | None = None  # where rbp was restored from, on the same scale


def infer_rule(elf: ElfFile, return_address: int) -> int:
    """GUESS for a function that keeps a frame pointer, and wherever the code leaves doubt."""
    if not elf.is_code(return_address) or not _follows_call(elf, return_address):
        return RuleKind.GUESS
    pending = [_Path(return_address)]
    seen: set[int] = set()
    while pending and len(seen) < _MOST_INSTRUCTIONS:
        path = pending.pop()
        if path.ip in seen:
            continue
        seen.add(path.ip)
        instruction = Decoder(64, elf.read(path.ip, 15), ip=path.ip).decode()
        if instruction.flow_control != FlowControl.RETURN:
            pending += _successors(path, instruction)
            continue
        size = path.popped + 8
        # Calls are made with rsp aligned to 16. A path that ran past a call that never returns,
        # into the next function, fails this test.
        if size > 0 and size % 16 == 0:
            saved_bp = 0 if path.bp_slot is None else size - path.bp_slot
            return pack_rule(RuleKind.FROM_SP, size, saved_bp)
    return RuleKind.GUESS


def _follows_call(elf: ElfFile, address: int) -> bool:
    return any(
        first.flow_control in _CALLS and first.next_ip == address
        for length in range(2, 9)
        for first in decode(elf, address - length, address)[:1]
    )


def _successors(path: _Path, instruction: Instruction) -> list[_Path]:
    flow, mnemonic = instruction.flow_control, instruction.mnemonic
    following = path._replace(ip=instruction.next_ip)
    if flow == FlowControl.UNCONDITIONAL_BRANCH:
        return [path._replace(ip=instruction.near_branch_target)]
    if flow == FlowControl.CONDITIONAL_BRANCH:
        return [path._replace(ip=instruction.near_branch_target), following]
    if flow in _CALLS or mnemonic == Mnemonic.SYSCALL:
        return [following]
    if flow != FlowControl.NEXT or mnemonic == Mnemonic.HLT:
        return []
    if Register.RSP not in written_registers(instruction):
        return [following]
    target = instruction.op0_register
    if mnemonic in (Mnemonic.PUSH, Mnemonic.POP) and target != Register.RSP:
        rise = instruction.stack_pointer_increment
        # A slot below the return address's rsp is filled later, by a function that is tail-called.
        if mnemonic == Mnemonic.POP and target == Register.RBP and path.bp_slot is None:
            following = following._replace(bp_slot=path.popped if path.popped >= 0 else None)
    elif mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
        rise = int.from_bytes(instruction.immediate(1).to_bytes(8), signed=True)
        rise = rise if mnemonic == Mnemonic.ADD else -rise
    else:
        return []
    return [following._replace(popped=path.popped + rise)]
