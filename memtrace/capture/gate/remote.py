"""System calls made by a stopped thread of the target. This runs in the keeper.

The keeper may be killed between any two steps. So the thread only ever points into code that would
put everything back by itself: `remote` in guard/gate/stubs.S.
"""

import errno
import math
import os
import signal
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from memtrace.errors import MemtraceError
from memtrace.process import procfs, ptrace
from memtrace.process.memory import Memory
from memtrace.process.ptrace import Event
from memtrace.process.x86_64 import RED_ZONE, SYSCALL_INSTRUCTION, Registers, Syscall

MEMFD_FLAGS = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING

_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
_RESTORED = ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "rip")
_NAME_BYTES = 64
_RESTART_SAME, _RESTART_REST = (-512, -513, -514), -516  # the kernel's ERESTART codes
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_ALL_SIGNALS = (1 << 64) - 1
_PROT_READ = 1
_LOADER_SECONDS, _CALL_SECONDS = 2.0, 10.0
_LOOK_FOR_DEATH_EVERY = 0.02


class RemoteCode(NamedTuple):
    code: bytes
    call_offset: int  # the entry that opens a descriptor is at 0


class Remote:
    """One descriptor may be open at a time."""

    def __init__(self, thread: int, memory: Memory, entry: int, code: RemoteCode) -> None:
        self._thread, self._memory = thread, memory
        self._open_entry, self._call_entry = entry, entry + code.call_offset
        self._descriptor = -1
        self._saved = ptrace.registers(thread)
        self._mask = ptrace.signal_mask(thread)
        _leave_restartable_sequence(thread, memory, self._saved)
        self._name = self._saved.rsp - RED_ZONE - _NAME_BYTES
        frame = struct.pack("<Q11q", self._mask, *_as_resumed(self._saved))
        self._frame = self._name - len(frame)
        memory.write(self._frame, frame)

    def call(self, number: Syscall, *arguments: int) -> int:
        return self._run(self._call_entry, number, *arguments)

    @contextmanager
    def memfd(self, name: str) -> Iterator[tuple[int, int]]:
        """Yields the target's descriptor, and one of our own that the caller is to close."""
        self._memory.write(self._name, name.encode() + b"\0")
        theirs = self._run(self._open_entry, Syscall.MEMFD_CREATE, self._name, MEMFD_FLAGS)
        self._descriptor = theirs
        try:
            yield theirs, _open_memfd(f"/proc/{self._thread}/fd/{theirs}")
        finally:
            self._descriptor = -1
            self.call(Syscall.CLOSE, theirs)

    def finish(self) -> None:
        # Only on its way from this kind of stop does the kernel restart an interrupted call.
        _go_to_plain_stop(self._thread)
        ptrace.set_signal_mask(self._thread, self._mask)
        ptrace.set_registers(self._thread, self._saved)

    def _run(self, entry: int, number: Syscall, *arguments: int) -> int:
        registers = Registers.from_buffer_copy(self._saved)
        registers.rip, registers.rsp, registers.rbx = entry, self._frame, self._descriptor
        registers.rax, registers.orig_rax = number, Syscall.NONE
        for name, value in zip(_ARGUMENTS, (*arguments, 0, 0, 0, 0, 0, 0), strict=False):
            setattr(registers, name, value)
        ptrace.set_registers(self._thread, registers)
        ptrace.set_signal_mask(self._thread, _ALL_SIGNALS)
        deadline = time.monotonic() + _CALL_SECONDS
        while _go_to_next_stop(self._thread, deadline) != _SYSCALL_STOP:
            if time.monotonic() > deadline:
                raise MemtraceError("its threads do not run; if it is frozen, thaw it first")
        while _go_to_next_stop(self._thread) != _SYSCALL_STOP:
            pass
        result = int(ptrace.registers(self._thread).rax)
        if -4096 < result < 0:
            raise MemtraceError(f"{number.name.lower()} failed in it: {os.strerror(-result)}")
        return result


@contextmanager
def borrow(thread: int, memory: Memory, entry: int, code: RemoteCode) -> Iterator[Remote]:
    """`entry` is executable memory that the program does not use."""
    if _event(thread) != Event.STOP:
        _go_to_plain_stop(thread)  # exec and fork have yet to store their results
    # If the code is there already, a thread that an earlier memtrace left may still be in it.
    before = memory.read(entry, len(code.code))
    memory.write(entry, code.code)
    remote = Remote(thread, memory, entry, code)
    try:
        yield remote
    finally:
        remote.finish()
        memory.write(entry, before)


def choose_thread(registers: dict[int, Registers]) -> int:
    """Raises TimeoutError if each thread waits for a vfork child."""
    for thread in sorted(registers, key=lambda thread: registers[thread].orig_rax < 0):
        if _event(thread) != Event.VFORK:
            return thread
    raise TimeoutError


def run_loader(threads: list[int], is_static: bool) -> None:
    """From the stop after exec, go on until libraries are mapped and the thread pointer is set.

    No constructor has run by then. This takes no breakpoint, which would outlive the keeper.
    """
    thread = threads[0]
    if _event(thread) != Event.EXEC:  # it was not held for long enough
        return
    deadline = time.monotonic() + _LOADER_SECONDS
    while time.monotonic() < deadline:
        _go_to_next_stop(thread, deadline)
        now = ptrace.registers(thread)
        # The loader protects the first library's relocations once it has mapped them all.
        is_relocating = now.orig_rax == Syscall.MPROTECT and now.rdx == _PROT_READ
        if now.fs_base and (is_relocating or (is_static and now.rax > 0)):
            break
    _go_to_plain_stop(thread)


def _event(thread: int) -> int:
    return ptrace.signal_code(thread) >> 8


def _wait(thread: int, deadline: float = math.inf) -> int:
    """The stop is left unreaped, so that the keeper sees the last one, and any death."""
    flags = os.WEXITED | os.WNOWAIT | os.WNOHANG | ptrace.WAIT_ALL
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        while not (report := os.waitid(os.P_PID, thread, flags)):
            if signal.sigtimedwait([signal.SIGCHLD], _LOOK_FOR_DEATH_EVERY):
                continue
            # A main thread's death is not reported while other threads wait at their exit stops.
            if "VmSize" not in procfs.status(thread):
                raise ProcessLookupError
            if time.monotonic() > deadline:
                ptrace.interrupt(thread)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if report.si_code != os.CLD_TRAPPED or report.si_status >> 8 == Event.EXIT:
        raise ProcessLookupError
    return report.si_status


def _is_signal(stop: int) -> bool:
    return stop < signal.NSIG


def _go_to_next_stop(thread: int, deadline: float = math.inf) -> int:
    ptrace.resume_to_syscall(thread)
    while _is_signal(stop := _wait(thread, deadline)):
        ptrace.resume_to_syscall(thread, stop)
    return stop


def _go_to_plain_stop(thread: int) -> None:
    stop = 0
    while stop >> 8 != Event.STOP:
        ptrace.interrupt(thread)
        ptrace.resume(thread, stop if _is_signal(stop) else 0)
        stop = _wait(thread)


def _as_resumed(saved: Registers) -> list[int]:
    """The registers as the kernel would leave them, with an interrupted call set to restart."""
    values = {name: getattr(saved, name) for name in _RESTORED}
    if saved.orig_rax >= 0 and saved.rax in (*_RESTART_SAME, _RESTART_REST):
        values["rax"] = Syscall.RESTART if saved.rax == _RESTART_REST else saved.orig_rax
        values["rip"] -= len(SYSCALL_INSTRUCTION)
    return list(values.values())


def _leave_restartable_sequence(thread: int, memory: Memory, registers: Registers) -> None:
    """The kernel would abort one, but forgets it on seeing the thread somewhere else."""
    try:
        area = ptrace.rseq_area(thread)
    except OSError as error:
        if error.errno != errno.EIO:  # an old kernel
            raise
        return
    section = memory.read(memory.word(area + 8) or 0, 32) if area else b""
    if len(section) == 32:
        start, length, abort = struct.unpack("<8xqqq", section)
        if 0 <= registers.rip - start < length:
            registers.rip = abort


def _open_memfd(path: str) -> int:
    """Another process that shares the target's descriptors could have put any file there."""
    handle, ours = os.open(path, os.O_PATH), os.memfd_create("memtrace")
    try:
        found = os.fstat(handle)
        if found.st_dev != os.fstat(ours).st_dev or found.st_size:
            raise MemtraceError("its descriptors changed while it was stopped")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDWR)
    finally:
        os.close(handle)
        os.close(ours)
