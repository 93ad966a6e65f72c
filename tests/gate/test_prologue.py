"""Moved prologues are run, and must compute what the originals do."""

import ctypes
import mmap
import struct

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from memtrace.capture.gate.prologue import UnmovableError, jump, move_prologue

START, HELPER, DATA, BRANCH, MOVED = 0x100, 0x80, 0x40, 0x180, 0x800


def relative(opcode, target, immediate=b""):
    length = len(opcode) + 4 + len(immediate)
    return lambda at: opcode + struct.pack("<i", target - at - length) + immediate


def fixed(text):
    return lambda _: bytes.fromhex(text)


# Each of these works on rdi, which the function returns.
INSTRUCTIONS = {
    "nop": fixed("90"),
    "endbr64": fixed("f30f1efa"),
    "push, pop": fixed("535b"),
    "inc": fixed("ffc7"),
    "add from data": relative(b"\x03\x3d", DATA),
    "imul from data": relative(b"\x69\x3d", DATA, struct.pack("<i", 3)),
    "test, short jz": lambda at: b"\x85\xff\x74" + bytes([BRANCH - at - 4]),
    "test, near js": relative(b"\x85\xff\x0f\x88", BRANCH),
    "short jmp": lambda at: b"\xeb" + bytes([BRANCH - at - 2]) + b"\x90" * 3,
    "near jmp": relative(b"\xe9", BRANCH),
    "call": relative(b"\xe8", HELPER),
    "call through data": relative(b"\xff\x15", DATA + 8),
    "ret": fixed("89f8c3cccc"),
}


@given(st.lists(st.sampled_from(sorted(INSTRUCTIONS)), min_size=1, max_size=5))
def test_a_moved_prologue_computes_the_same(names):
    page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    base = ctypes.addressof(ctypes.c_char.from_buffer(page))
    code = b""
    for name in ["inc", *names]:
        code += INSTRUCTIONS[name](START + len(code))
    code += bytes.fromhex("89f8c3")
    assume(len(code) >= 5)
    page[START : START + len(code)] = code
    page[DATA : DATA + 16] = struct.pack("<qq", 1000, base + HELPER)
    page[HELPER : HELPER + 4] = bytes.fromhex("033c24c3")  # adds its return address
    page[BRANCH : BRANCH + 4] = bytes.fromhex("8d4707c3")
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(base + START)
    inputs = (-9, -1, 0, 5)
    expected = [function(number) for number in inputs]

    prologue = move_prologue(code + b"\xcc" * 8, base + START, len(code))
    page[MOVED : MOVED + len(prologue)] = prologue.at(base + MOVED)
    page[START : START + 5] = jump(base + START, base + MOVED)

    assert [function(number) for number in inputs] == expected


@pytest.mark.parametrize(
    ("code", "size", "reason"),
    [
        ("90 ffcf 75fc c3", 6, "jumps back"),
        ("31c0 c3 55 4889e5", 3, "shorter than a jump"),
        ("ffd6 31c0 c3", 5, "call"),  # the callee would return into the patch
        ("0f05 31c0 c3", 5, "syscall"),
        ("e310 31c0 c3", 5, "jrcxz"),
    ],
)
def test_what_cannot_move_is_refused(code, size, reason):
    with pytest.raises(UnmovableError, match=reason):
        move_prologue(bytes.fromhex(code) + bytes(16), 0x1000, size)


def test_a_patch_never_straddles_two_pages():
    with pytest.raises(UnmovableError, match="end of a page"):
        move_prologue(b"\x90" * 16, 0xFFD, 16)
