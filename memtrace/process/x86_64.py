"""Registers and system call numbers: all that this package knows of the processor."""

import ctypes
from enum import IntEnum

REGISTER_NAMES = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx"),
    *("rsi", "rdi", "orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base", "gs_base"),
    *("ds", "es", "fs", "gs"),
)
CALLEE_SAVED = ("rbx", "rbp", "r12", "r13", "r14", "r15")
CODE_SEGMENT_64 = 0x33
RED_ZONE = 128
SYSCALL_INSTRUCTION = b"\x0f\x05"
VECTOR_REGISTER_SET = 0x202  # NT_X86_XSTATE
SSE_REGISTER_SET = 2  # NT_PRFPREG
PAGE = 4096


class Registers(ctypes.Structure):
    """The kernel's user_regs_struct. Signed, since rax holds errors; user addresses fit."""

    _fields_ = [(name, ctypes.c_int64) for name in REGISTER_NAMES]


class Syscall(IntEnum):
    NONE = -1
    CLOSE = 3
    MMAP = 9
    MPROTECT = 10
    RT_SIGPROCMASK = 14
    MREMAP = 25
    MADVISE = 28
    CLONE = 56
    FORK = 57
    VFORK = 58
    EXECVE = 59
    EXIT = 60
    PTRACE = 101
    SETGROUPS = 116
    SETFSUID = 122
    SETFSGID = 123
    MUNLOCK = 150
    PERSONALITY = 135
    PRCTL = 157
    FUTEX = 202
    RESTART = 219
    CLOCK_GETTIME = 228
    EXIT_GROUP = 231
    EPOLL_WAIT = 232
    EPOLL_PWAIT = 281
    PERF_EVENT_OPEN = 298
    MEMFD_CREATE = 319
    BPF = 321
    URETPROBE = 335
    CLONE3 = 435
    PIDFD_GETFD = 438
