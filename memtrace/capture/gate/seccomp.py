"""Tells beforehand what a thread's seccomp filters would do to a system call."""

import errno
import operator
import os
import re
import struct
from collections.abc import Callable, Sequence
from itertools import count

from memtrace.errors import MemtraceError
from memtrace.process import procfs, ptrace
from memtrace.process.x86_64 import Syscall

_STRICT_MODE = b"1"
_AUDIT_ARCH_X86_64 = 0xC000003E
_HARMLESS_ACTIONS = (0x7FFF, 0x7FFC)  # allow, log
_LOAD, _LOAD_X, _STORE, _STORE_X, _ARITHMETIC, _JUMP, _RETURN, _MOVE = range(8)
_IMMEDIATE, _ABSOLUTE, _SCRATCH = 0x00, 0x20, 0x60
_OPERATIONS: dict[int, Callable[[int, int], int]] = {
    0x00: operator.add,
    0x10: operator.sub,
    0x20: operator.mul,
    0x30: operator.floordiv,
    0x40: operator.or_,
    0x50: operator.and_,
    0x60: lambda a, b: a << (b & 31),
    0x70: lambda a, b: a >> (b & 31),
    0x80: lambda a, _: -a,
    0xA0: operator.xor,
}
_CONDITIONS = {0x10: operator.eq, 0x20: operator.gt, 0x30: operator.ge, 0x40: operator.and_}


def read_filters(*threads: int) -> tuple[bytes, ...]:
    """The filters of stopped threads that could object to the gate."""
    filters: set[bytes] = set()
    unread: dict[tuple[bytes, ...], int] = {}
    for thread in threads:
        if not (confinement := _confinement(thread)):
            continue
        try:
            for index in count():
                filters.add(ptrace.seccomp_filter(thread, index))
        except OSError as error:
            if error.errno != errno.ENOENT:
                unread[confinement] = thread
    for confinement, thread in unread.items():
        if confinement[0] == _STRICT_MODE:
            raise MemtraceError("it runs in seccomp's strict mode, where the gate would kill it")
        if not _is_confined_as_we_are(thread, confinement):
            raise MemtraceError(
                "it has a seccomp filter that might kill it; to read that filter, memtrace must "
                "run with CAP_SYS_ADMIN and under no filter itself"
            )
    return tuple(filters)


def _confinement(thread: int) -> tuple[bytes, ...]:
    """The mode, and since Linux 5.9 the number of filters. The target is paused, so be quick."""
    return tuple(re.findall(rb"\nSeccomp(?:_filters)?:\t([1-9]\d*)", procfs.read(thread, "status")))


def _is_confined_as_we_are(thread: int, confinement: tuple[bytes, ...]) -> bool:
    """Both inherited the container's or the service's filter, under which memtrace works."""
    ours = os.getpid()
    same_count = len(confinement) == 2 and confinement == _confinement(ours)
    if not same_count or procfs.read(thread, "cgroup") != procfs.read(ours, "cgroup"):
        return False
    os.close(os.memfd_create("memtrace"))  # the one call that memtrace might not have made yet
    return True


def require_allowed(filters: Sequence[bytes], call: Syscall, *arguments: int, ip: int) -> None:
    words = [argument % (1 << 64) for argument in (*arguments, 0, 0, 0, 0, 0, 0)[:6]]
    data = struct.pack("<II7Q", call, _AUDIT_ARCH_X86_64, ip, *words)
    if any(run_filter(program, data) >> 16 not in _HARMLESS_ACTIONS for program in filters):
        raise MemtraceError(
            f"its seccomp filter forbids {call.name.lower()}, which the gate needs; "
            "allow that call, or use plain `memtrace attach`"
        )


def run_filter(program: bytes, data: bytes) -> int:
    """Interprets classic BPF that the kernel has accepted as a seccomp filter."""
    a = x = position = 0
    scratch = [0] * 16
    while True:
        code, if_true, if_false, constant = struct.unpack_from("<HBBI", program, 8 * position)
        position += 1
        kind, operation, operand = code & 7, code & 0xF0, x if code & 8 else constant
        if kind in (_LOAD, _LOAD_X):
            if operation == _ABSOLUTE:
                value = int.from_bytes(data[constant : constant + 4], "little")
            elif operation == _SCRATCH:
                value = scratch[constant]
            else:
                value = constant if operation == _IMMEDIATE else len(data)
            a, x = (value, x) if kind == _LOAD else (a, value)
        elif kind in (_STORE, _STORE_X):
            scratch[constant] = a if kind == _STORE else x
        elif kind == _ARITHMETIC:
            try:
                a = _OPERATIONS[operation](a, operand) & 0xFFFFFFFF
            except ZeroDivisionError:
                return 0
        elif kind == _JUMP and operation:
            position += if_true if _CONDITIONS[operation](a, operand) else if_false
        elif kind == _JUMP:
            position += constant
        elif kind == _RETURN:
            return a if operation else int(constant)
        else:
            a = x = x if operation else a
