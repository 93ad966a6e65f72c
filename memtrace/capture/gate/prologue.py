"""Moves a function's first instructions elsewhere, to make room for a jump."""

import struct
from dataclasses import dataclass, field

from iced_x86 import Code, Decoder, FlowControl, Instruction, Mnemonic, OpKind

from memtrace.process.x86_64 import PAGE

JUMP_BYTES = 5
_JUMP = b"\xe9"
_NO_WAY_ON = (FlowControl.RETURN, FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH)


class UnmovableError(Exception):
    """The message completes "the function ..."."""


def jump(address: int, target: int) -> bytes:
    return _JUMP + struct.pack("<i", target - address - JUMP_BYTES)


def jump_target(address: int, code: bytes) -> int | None:
    if len(code) < JUMP_BYTES or not code.startswith(_JUMP):
        return None
    return address + JUMP_BYTES + int.from_bytes(code[1:JUMP_BYTES], "little", signed=True)


@dataclass
class Prologue:
    """Code that does what a function's start does, and then goes on in the function."""

    original: bytes = b""  # all that the move relies on
    offsets: dict[int, int] = field(default_factory=dict)  # of instructions: old to new
    _code: bytearray = field(default_factory=bytearray)
    _links: list[tuple[int, int, int]] = field(default_factory=list)  # field, base, target

    def __len__(self) -> int:
        return len(self._code)

    def at(self, address: int) -> bytes:
        """Raises struct.error if the function or its data are out of reach from there."""
        code = bytearray(self._code)
        for place, base, target in self._links:
            struct.pack_into("<i", code, place, target - address - base)
        return bytes(code)

    def _add(self, code: bytes, target: int | None = None, place: int = -4) -> None:
        start = len(self._code)
        self._code += code
        if target is not None:
            self._links.append((start + place % len(code), len(self._code), target))

    def _add_jump(self, target: int) -> None:
        self._add(_JUMP + bytes(4), target)


def move_prologue(code: bytes, address: int, size: int) -> Prologue:
    """`code` holds the function, which is `size` bytes long, and a little of what follows."""
    if address % PAGE > PAGE - JUMP_BYTES:
        raise UnmovableError("begins at the very end of a page")  # no single write would do
    for branch in Decoder(64, code[:size], ip=address):
        if 0 < branch.near_branch_target - address < JUMP_BYTES:
            raise UnmovableError("jumps back into its first five bytes")

    prologue, decoder = Prologue(), Decoder(64, code, ip=address)
    goes_on = True
    while goes_on and (offset := decoder.ip - address) < JUMP_BYTES:
        instruction = decoder.decode()
        prologue.offsets[offset] = len(prologue)
        place = decoder.get_constant_offsets(instruction).displacement_offset
        raw = code[offset : offset + instruction.len]
        goes_on = _move(prologue, instruction, raw, place, address + JUMP_BYTES)
    if goes_on:
        prologue._add_jump(decoder.ip)
    while decoder.ip < address + JUMP_BYTES:
        if decoder.decode().mnemonic not in (Mnemonic.NOP, Mnemonic.INT3):
            raise UnmovableError("is shorter than a jump")
    prologue.original = code[: decoder.ip - address]
    return prologue


def _move(moved: Prologue, instruction: Instruction, raw: bytes, place: int, free: int) -> bool:
    """Returns whether the next instruction follows. `free` is the first byte after the patch."""
    flow, target = instruction.flow_control, instruction.near_branch_target
    is_direct = instruction.op0_kind == OpKind.NEAR_BRANCH64
    is_relative = instruction.is_ip_rel_memory_operand
    data = instruction.ip_rel_memory_address if is_relative else None
    is_call = instruction.code == Code.CALL_REL32_64 or (
        instruction.code == Code.CALL_RM64 and is_relative
    )
    if is_call and instruction.next_ip >= free:
        # The callee returns to the function itself, where unwinders can follow it.
        low, high = struct.unpack("4s4s", struct.pack("<Q", instruction.next_ip))
        moved._add(b"\x68" + low + b"\xc7\x44\x24\x04" + high)  # push; movl to 4(%rsp)
        moved._add(b"\xff\x25" + bytes(4), data) if data else moved._add_jump(target)
        return False
    if instruction.is_jmp_short_or_near:
        moved._add_jump(target)
    elif instruction.is_jcc_short_or_near:
        condition = raw[-2 if instruction.is_jcc_short else -5] & 15
        moved._add(bytes([0x0F, 0x80 | condition, 0, 0, 0, 0]), target)
    elif flow in (FlowControl.NEXT, *_NO_WAY_ON) and not is_direct:
        moved._add(raw, data, place)
    else:
        raise UnmovableError(f"begins with `{instruction}`")
    return flow not in _NO_WAY_ON
