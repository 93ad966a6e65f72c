"""ptrace requests. Each raises ProcessLookupError if the thread is dead or not stopped."""

import ctypes
import errno
from enum import IntEnum

from memtrace.process.system import syscall
from memtrace.process.x86_64 import SSE_REGISTER_SET, VECTOR_REGISTER_SET, Registers, Syscall

WAIT_ALL = 0x40000000  # __WALL: threads as well as children
# Without it, a keeper that is killed during a system call stop leaves the thread a SIGTRAP.
_MARK_SYSCALL_STOPS = 1


class Event(IntEnum):
    FORK = 1
    VFORK = 2
    CLONE = 3
    EXEC = 4
    EXIT = 6
    STOP = 128


class _Request(IntEnum):
    PEEKDATA = 2
    CONT = 7
    GETREGS = 12
    SETREGS = 13
    DETACH = 17
    SYSCALL = 24
    GETEVENTMSG = 0x4201
    GETSIGINFO = 0x4202
    GETREGSET = 0x4204
    SEIZE = 0x4206
    INTERRUPT = 0x4207
    LISTEN = 0x4208
    GETSIGMASK = 0x420A
    SETSIGMASK = 0x420B
    SECCOMP_GET_FILTER = 0x420C
    GET_RSEQ_CONFIGURATION = 0x420F


def _ptrace(request: _Request, thread: int, address: int = 0, data: int = 0) -> int:
    return syscall(Syscall.PTRACE, request, thread, address, data)


def _word(request: _Request, thread: int, address: int = 0) -> int:
    word = ctypes.c_uint64()
    _ptrace(request, thread, address, ctypes.addressof(word))
    return word.value


def seize(thread: int) -> None:
    """Trace a thread, and all that it starts, without stopping it."""
    options = sum(1 << event for event in Event if event is not Event.STOP)
    _ptrace(_Request.SEIZE, thread, 0, options | _MARK_SYSCALL_STOPS)


def interrupt(thread: int) -> None:
    _ptrace(_Request.INTERRUPT, thread)


def resume(thread: int, signal_number: int = 0) -> None:
    _ptrace(_Request.CONT, thread, 0, signal_number)


def resume_to_syscall(thread: int, signal_number: int = 0) -> None:
    _ptrace(_Request.SYSCALL, thread, 0, signal_number)


def listen(thread: int) -> None:
    """Leave a thread in its job-control stop, from which SIGCONT wakes it."""
    _ptrace(_Request.LISTEN, thread)


def detach(thread: int) -> None:
    _ptrace(_Request.DETACH, thread)


def event_message(thread: int) -> int:
    return _word(_Request.GETEVENTMSG, thread)


def read_word(thread: int, address: int) -> int:
    return _word(_Request.PEEKDATA, thread, address)


def signal_code(thread: int) -> int:
    """The si_code of the signal that the thread is about to take."""
    info = (ctypes.c_int * 32)()
    _ptrace(_Request.GETSIGINFO, thread, 0, ctypes.addressof(info))
    return int(info[2])


def signal_mask(thread: int) -> int:
    return _word(_Request.GETSIGMASK, thread, 8)


def set_signal_mask(thread: int, mask: int) -> None:
    word = ctypes.c_uint64(mask)
    _ptrace(_Request.SETSIGMASK, thread, 8, ctypes.addressof(word))


def seccomp_filter(thread: int, index: int) -> bytes:
    buffer = ctypes.create_string_buffer(8 * 4096)  # BPF_MAXINSNS
    length = _ptrace(_Request.SECCOMP_GET_FILTER, thread, index, ctypes.addressof(buffer))
    return buffer.raw[: 8 * length]


def rseq_area(thread: int) -> int:
    configuration = (ctypes.c_uint64 * 3)()
    _ptrace(_Request.GET_RSEQ_CONFIGURATION, thread, 24, ctypes.addressof(configuration))
    return int(configuration[0])


def registers(thread: int) -> Registers:
    values = Registers()
    _ptrace(_Request.GETREGS, thread, 0, ctypes.addressof(values))
    return values


def set_registers(thread: int, values: Registers) -> None:
    _ptrace(_Request.SETREGS, thread, 0, ctypes.addressof(values))


def vector_registers(thread: int) -> bytes:
    buffer = ctypes.create_string_buffer(4096)  # through AVX-512; matrix tiles hold no pointers
    vector = (ctypes.c_uint64 * 2)(ctypes.addressof(buffer), len(buffer))
    try:
        _ptrace(_Request.GETREGSET, thread, VECTOR_REGISTER_SET, ctypes.addressof(vector))
    except OSError as error:
        if error.errno != errno.ENODEV:  # no XSAVE, as in many virtual machines
            raise
        _ptrace(_Request.GETREGSET, thread, SSE_REGISTER_SET, ctypes.addressof(vector))
    return buffer.raw[: vector[1]]
