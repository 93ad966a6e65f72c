"""The bpf and perf_event_open system calls. Each maker returns a descriptor that we own."""

import ctypes
import os
import struct
from enum import IntEnum
from pathlib import Path

from memtrace.process.system import syscall
from memtrace.process.x86_64 import Syscall

MAPPABLE = 1 << 10  # BPF_F_MMAPABLE
_MAP_CREATE, _PROG_LOAD, _RAW_TRACEPOINT_OPEN, _LINK_CREATE = 0, 5, 17, 28
_MAP_UPDATE, _MAP_DELETE = 2, 3
_LOAD_MAP_DESCRIPTOR = 0x18, 1  # the opcode and source register of such an instruction
_UPROBE_EVENTS = Path("/sys/bus/event_source/devices/uprobe/type")


class MapType(IntEnum):
    HASH = 1
    ARRAY = 2
    LRU_HASH = 9
    RING = 27


class ProgramType(IntEnum):
    UPROBE = 2
    RAW_TRACEPOINT = 17


class AttachType(IntEnum):
    DEFAULT = 0
    PERF_EVENT = 41
    UPROBE_MULTI = 48


def _buffer(data: bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(data)


def _bpf(command: int, layout: str, *fields: int | ctypes.Array[ctypes.c_char]) -> int:
    values = (field if isinstance(field, int) else ctypes.addressof(field) for field in fields)
    attributes = _buffer(struct.pack(layout, *values))
    return syscall(Syscall.BPF, command, ctypes.addressof(attributes), struct.calcsize(layout))


def create_map(kind: MapType, key_size: int, value_size: int, entries: int, flags: int = 0) -> int:
    return _bpf(_MAP_CREATE, "5I", kind, key_size, value_size, entries, flags)


def set_element(descriptor: int, key: bytes, value: bytes) -> None:
    _bpf(_MAP_UPDATE, "IQQ8x", descriptor, _buffer(key), _buffer(value))


def delete_element(descriptor: int, key: bytes) -> None:
    _bpf(_MAP_DELETE, "IQ", descriptor, _buffer(key))


def load_program(code: bytes, maps: dict[int, int], kind: ProgramType, attach: AttachType) -> int:
    """`maps` gives the descriptor for each number by which the code names a map."""
    patched = bytearray(code)
    for at in range(0, len(code), 8):
        if (code[at], code[at + 1] >> 4) == _LOAD_MAP_DESCRIPTOR:
            struct.pack_into("i", patched, at + 4, maps[struct.unpack_from("i", code, at + 4)[0]])
    instructions, licence = _buffer(bytes(patched)), _buffer(b"Dual BSD/GPL")
    return _bpf(_PROG_LOAD, "IIQQ44xI", kind, len(code) // 8, instructions, licence, attach)


def link_uprobes(program: int, path: str, cookies: dict[int, int], pid: int, returns: bool) -> int:
    """One link for all of a file's probes; `cookies` are by file offset."""
    assert pid, "a uprobe without a pid traps every process on the machine"
    words = f"{len(cookies)}Q"
    return _bpf(
        _LINK_CREATE,
        "I4xI4xQQ8xQIIi4x",
        *(program, AttachType.UPROBE_MULTI, _buffer(os.fsencode(path))),
        _buffer(struct.pack(words, *cookies)),
        _buffer(struct.pack(words, *cookies.values())),
        *(len(cookies), returns, pid),
    )


def link_perf_uprobe(
    program: int, path: str, offset: int, cookie: int, thread: int, returns: bool
) -> int:
    assert thread > 0, "a uprobe without a pid traps every process on the machine"
    name, layout = _buffer(os.fsencode(path)), "IIQ40xQQ"
    source, size = int(_UPROBE_EVENTS.read_text()), struct.calcsize(layout)
    attributes = _buffer(struct.pack(layout, source, size, returns, ctypes.addressof(name), offset))
    any_cpu, no_group, close_on_exec = -1, -1, 8
    event = syscall(
        Syscall.PERF_EVENT_OPEN,
        *(ctypes.addressof(attributes), thread, any_cpu, no_group, close_on_exec),
    )
    try:
        return _bpf(_LINK_CREATE, "IiI4xQ", program, event, AttachType.PERF_EVENT, cookie)
    finally:
        os.close(event)  # the link holds it


def link_raw_tracepoint(program: int, name: str) -> int:
    return _bpf(_RAW_TRACEPOINT_OPEN, "QI4x", _buffer(name.encode()), program)
