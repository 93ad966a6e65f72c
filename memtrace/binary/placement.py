"""Chooses the instructions of a function on which probes go."""

from collections.abc import Iterator

from iced_x86 import Code, FlowControl, Instruction, Register

from memtrace.binary.allocators import Function
from memtrace.binary.elf import ElfFile, per_file
from memtrace.binary.frame_tables import entry_at
from memtrace.binary.instructions import decode, written_registers

_ARGUMENTS = (Register.RDI, Register.RSI, Register.RDX, Register.RCX, Register.R8, Register.R9)
_JUMPS = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.CONDITIONAL_BRANCH)
_MOST_PARTS = 64


@per_file
def probe_site(elf: ElfFile, function: Function) -> int:
    """Where to catch each call once, with the stack and the arguments still as at the entry.

    The kernel emulates a few kinds of instruction and single-steps the rest, at the price of a
    second trap.
    """
    used = (
        function.pointer_argument,
        function.size_argument,
        function.count_argument,
        function.result_argument,
    )
    kept = {Register.RSP, Register.RBP, *(_ARGUMENTS[i] for i in used if i is not None)}
    body = decode(elf, function.address, function.address + function.size)
    targets = {i.near_branch_target for i in body if i.flow_control in _JUMPS}
    for instruction in body:
        if instruction.ip != function.address and instruction.ip in targets:
            break
        if _is_emulated(instruction):
            return instruction.ip
        if instruction.flow_control != FlowControl.NEXT or kept & written_registers(instruction):
            break
    return function.address


@per_file
def return_sites(elf: ElfFile, function: Function) -> list[int]:
    """Every `ret` through which a call may end, in cold parts and tail-called functions too."""
    return sorted({i.ip for i in _reachable(elf, function) if i.flow_control == FlowControl.RETURN})


def _reachable(elf: ElfFile, function: Function) -> Iterator[Instruction]:
    # Whole parts are decoded, since no jump leads to a catch block or out of a switch.
    pending = [function.address]
    parts: list[range] = []
    while pending and len(parts) < _MOST_PARTS:
        address = _past_stub(elf, pending.pop())
        if address is None or any(address in part for part in parts):
            continue
        parts.append(_part_at(elf, address))
        for instruction in decode(elf, parts[-1].start, parts[-1].stop):
            yield instruction
            if (
                instruction.flow_control in _JUMPS
                and instruction.near_branch_target not in parts[-1]
            ):
                pending.append(instruction.near_branch_target)
            elif _jumps_through_slot(instruction):
                pending.append(instruction.ip)


def _past_stub(elf: ElfFile, address: int) -> int | None:
    """Where a jump to `address` leads once it is through the PLT; None if out of the file."""
    for instruction in decode(elf, address, address + 16):
        if _jumps_through_slot(instruction):
            name = elf.slot_name(instruction.ip_rel_memory_address)
            symbol = elf.symbol(name) if name else None
            return symbol.address if symbol else None
        if instruction.code != Code.ENDBR64:
            break
    return address


def _part_at(elf: ElfFile, address: int) -> range:
    if entry := entry_at(elf, address):
        return range(entry.start, entry.end)
    symbol = elf.symbol_at(address)
    return range(symbol.address, symbol.address + symbol.size) if symbol else range(0)


def _jumps_through_slot(instruction: Instruction) -> bool:
    return instruction.code == Code.JMP_RM64 and instruction.is_ip_rel_memory_operand


def _is_emulated(instruction: Instruction) -> bool:
    """After branch_setup_xol_ops and push_setup_xol_ops in arch/x86/kernel/uprobes.c."""
    if instruction.code == Code.PUSH_R64:
        return len(instruction) == 1 + (instruction.op0_register >= Register.R8)
    return (
        (instruction.code == Code.NOPD and len(instruction) == 1)
        or instruction.is_jcc_short_or_near
        or instruction.is_jmp_short_or_near
        or instruction.is_call_near
    )
