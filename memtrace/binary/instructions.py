"""Decodes a file's x86-64 instructions."""

from iced_x86 import Decoder, Instruction, InstructionInfoFactory, OpAccess, RegisterExt

from memtrace.binary.elf import ElfFile

_READS = (OpAccess.NONE, OpAccess.READ, OpAccess.COND_READ, OpAccess.NO_MEM_ACCESS)
_LARGEST_FUNCTION = 1 << 16
_INFO = InstructionInfoFactory()


def decode(elf: ElfFile, start: int, end: int) -> list[Instruction]:
    code = elf.read(start, min(end - start, _LARGEST_FUNCTION))
    return list(Decoder(64, code, ip=start)) if code else []


def written_registers(instruction: Instruction) -> set[int]:
    """The full registers of which the instruction may change any part."""
    uses = _INFO.info(instruction).used_registers()
    return {RegisterExt.full_register(use.register) for use in uses if use.access not in _READS}
