"""Starts the program as a shell would, traced from before its first instruction."""

import errno
import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from memtrace.errors import EXIT_CANNOT_RUN, EXIT_NOT_FOUND, MemtraceError
from memtrace.process import ptrace
from memtrace.process.system import syscall
from memtrace.process.user import User
from memtrace.process.x86_64 import Syscall

_PR_SET_PTRACER = 0x59616D61
_SERVE_EVERY = 0.05


class NoPtraceError(MemtraceError):
    """The program has not been started."""


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[bytes, bytes]
    user: User
    needs_ptrace: bool = False
    debugger_parent: int = 0  # a process whose children may trace it, where Yama is in force


class Spawned(NamedTuple):
    pid: int
    traced: bool


def spawn(command: Command, serve: Callable[[], None]) -> Spawned:
    """Returns once exec has succeeded. Until then `serve` is called, lest a signal stop it."""
    wait_for_go, go = os.pipe()
    failure, report_failure = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(go)
        _become_program(command, wait_for_go, report_failure)
    os.close(report_failure)
    try:
        ptrace.seize(pid)
        traced = True
    except OSError:
        traced = False
        if command.needs_ptrace:
            os.close(go)  # the child then exits
            raise NoPtraceError(
                "ptrace is not permitted here; it takes CAP_SYS_PTRACE, or use --guard"
            ) from None
    os.write(go, b"!")
    while not select.select([failure], [], [], _SERVE_EVERY)[0]:
        serve()
    code = int(os.read(failure, 16) or 0)
    for descriptor in (wait_for_go, go, failure):
        os.close(descriptor)
    if code:
        raise cannot_start(command.arguments[0], code)
    return Spawned(pid, traced)


def _become_program(command: Command, wait_for_go: int, report_failure: int) -> NoReturn:
    try:
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        if os.read(wait_for_go, 1):
            command.user.become()
            if command.debugger_parent:
                with suppress(OSError):  # no Yama
                    syscall(Syscall.PRCTL, _PR_SET_PTRACER, command.debugger_parent)
            os.execvpe(command.arguments[0], command.arguments, command.environment)
    except (OSError, ValueError) as error:
        os.write(report_failure, b"%d" % getattr(error, "errno", errno.ENOENT))
    finally:
        os._exit(EXIT_CANNOT_RUN)


def cannot_start(name: str, code: int) -> MemtraceError:
    if code == errno.ENOENT and not os.access(name, os.F_OK):
        return MemtraceError(f"{name}: command not found; check its name and PATH", EXIT_NOT_FOUND)
    if code == errno.ENOENT and "/" not in name:
        return MemtraceError(f"{name}: command not found; did you mean ./{name}?", EXIT_NOT_FOUND)
    remedies = {
        errno.ENOENT: "its interpreter is missing; check its #! line or its loader",
        errno.EACCES: "permission denied; it must be a file that its user may execute (chmod +x)",
        errno.ENOEXEC: "not a program for this machine; a script needs a #! line",
    }
    reason = remedies.get(code, os.strerror(code))
    return MemtraceError(f"cannot run {name}: {reason}", EXIT_CANNOT_RUN)
