"""A forked process that runs the command once, and sees to it that nothing of the run is left.

Orphans become its children, and it ends them all when memtrace says so, or dies.
"""

import errno
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.keeper.spawn import Command, cannot_start
from memtrace.process.system import syscall
from memtrace.process.x86_64 import Syscall

KILLED_BY = 128  # plus the signal

_PR_SET_CHILD_SUBREAPER = 36
_ADDR_NO_RANDOMIZE, _QUERY_PERSONALITY = 0x40000, 0xFFFFFFFF
_SECONDS_TO_TIDY_UP = 2.0
_RESULT = struct.Struct("3i?")
_NO_STATUS = -1


class Ending(NamedTuple):
    pid: int
    status: int | None  # as wait gives it; None if the program had to be stopped
    left_processes: bool

    @property
    def exit_status(self) -> int:
        """As a shell gives it."""
        code = os.waitstatus_to_exitcode(self.status or 0)
        return code if code >= 0 else KILLED_BY - code


class Streams(NamedTuple):
    stdin: int | None  # None: memtrace's own
    stdout: int
    stderr: int


class Start(NamedTuple):
    command: Command
    signal_mask: set[int | signal.Signals]  # the one that memtrace was started with
    seconds_for_children: float  # after the program's exit


class Warden:
    def __init__(self, start: Start, streams: Streams, unwanted: list[int]) -> None:
        """`unwanted`: memtrace's ends of the streams."""
        self._name = start.command.arguments[0]
        self.connection, theirs = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self.connection.close()
                for descriptor in unwanted:
                    os.close(descriptor)
                theirs.send(_Watch(theirs).run(start, streams))
            finally:
                os._exit(0)
        theirs.close()

    def pass_on(self, number: int) -> None:
        """Sends the program a signal, or 0, and gives it a moment to end by itself."""
        with suppress(OSError):
            self.connection.send(bytes([number]))

    def finish(self) -> Ending:
        """Kills what is still running."""
        result = b""
        with self.connection, suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
            result = self.connection.recv(_RESULT.size)
        with suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(self._pid, 0)
        if not result:
            raise MemtraceError("the process that watches the runs was killed; run it again")
        error, pid, status, left_processes = _RESULT.unpack(result)
        if error:
            raise cannot_start(self._name, error)
        return Ending(pid, None if status == _NO_STATUS else status, left_processes)


class _Watch:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._pid = 0
        self._status = _NO_STATUS

    def run(self, start: Start, streams: Streams) -> bytes:
        try:
            program = _start(start, streams)
        except OSError as error:
            return _RESULT.pack(error.errno or errno.ENOENT, 0, 0, False)
        self._pid = program.pid
        try:
            self._wait(start.seconds_for_children)
            return _RESULT.pack(0, self._pid, self._status, self._reap())
        finally:
            self._kill_all()

    def _wait(self, seconds_for_children: float) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
        poller = select.poll()
        for descriptor in (woken, self._connection):
            poller.register(descriptor, select.POLLIN)
        deadline = float("inf")
        while self._reap() and (now := time.monotonic()) < deadline:
            if self._status != _NO_STATUS:
                deadline = min(deadline, now + seconds_for_children)
            for descriptor, _ in poller.poll(min(deadline - now, 60) * 1000):
                if not (order := os.read(descriptor, 4096)):
                    return
                if descriptor != woken:
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_TIDY_UP)
                    self._signal_children(order[0])

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid and self._status == _NO_STATUS:
                    self._status = ended[1]
        except ChildProcessError:
            return False
        return True

    def _signal_children(self, number: int) -> bool:
        """Only children, whose pids cannot be reused until they are reaped here."""
        reached = False
        for child in procfs.children(os.getpid()):
            with suppress(OSError):  # it may have become another user
                os.kill(child, number)
                reached = True
        return reached

    def _kill_all(self) -> None:
        while self._reap() and self._signal_children(signal.SIGKILL):
            time.sleep(0.001)


def _start(start: Start, streams: Streams) -> "subprocess.Popen[bytes]":
    syscall(Syscall.PRCTL, _PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # Fixed addresses make programs that print or hash pointers repeatable.
    with suppress(OSError):  # container sandboxes forbid it
        persona = syscall(Syscall.PERSONALITY, _QUERY_PERSONALITY)
        syscall(Syscall.PERSONALITY, persona | _ADDR_NO_RANDOMIZE)
    # A fill may crash it dozens of times.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))

    def before_exec() -> None:
        start.command.user.become()
        signal.pthread_sigmask(signal.SIG_SETMASK, start.signal_mask)

    program = subprocess.Popen(
        start.command.arguments,
        env=start.command.environment,
        stdin=streams.stdin,
        stdout=streams.stdout,
        stderr=streams.stderr,
        close_fds=False,
        preexec_fn=before_exec,
    )
    os.setpgid(0, 0)  # so that it survives a kill of the whole job, and can finish that
    for descriptor in filter(None, streams):
        os.close(descriptor)
    return program
