"""Hands a process that is held at its first error over to gdb."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from memtrace.errors import MemtraceError
from memtrace.process.user import User, user_of

if TYPE_CHECKING:
    from memtrace.process.keeper.client import Keeper
    from memtrace.report.model import Finding
    from memtrace.tracer.output import Output

_PAUSE_SECONDS = 10.0
# Runs in gdb: lift the stop of the hand-over, then go to the thread and the line that erred.
_ARRIVE = """
import os, signal
gdb.execute("handle SIGSTOP nostop noprint nopass", to_string=True)
gdb.execute("handle SIGCONT nostop noprint", to_string=True)
frame = gdb.newest_frame()
os.kill({pid}, signal.SIGCONT)
for thread in gdb.selected_inferior().threads():
    if thread.ptid[1] == {thread}:
        thread.switch()
        frame = gdb.newest_frame()
while frame and frame.find_sal().line != {line}:
    frame = frame.older()
if frame:
    frame.select()
gdb.execute("frame")
"""


def find_gdb() -> str:
    if path := shutil.which("gdb"):
        return path
    raise MemtraceError("--gdb needs gdb; install it (apt install gdb)")


class Debugger:
    def __init__(self, keeper: Keeper, output: Output) -> None:
        self._keeper, self._output = keeper, output
        self._errors: dict[int, Finding] = {}  # the first of each process
        self._used = False

    def note(self, finding: Finding) -> None:
        """Takes the place of Output.announce."""
        self._output.announce(finding)
        if not (finding.probable or self._output.suppresses(finding)):
            self._errors.setdefault(finding.pid, finding)

    def wants(self, pid: int) -> bool:
        return pid in self._errors and not self._used

    def take_over(self, pid: int, let_go: Callable[[int], None]) -> None:
        """Returns when gdb has ended. The process then runs on untraced, if it still lives."""
        self._used = True
        finding, user = self._errors[pid], user_of(pid)
        self._output.explain(finding)
        with suppress(ProcessLookupError), ExitStack() as stack:
            stack.callback(os.close, process := os.pidfd_open(pid))
            stack.callback(signal.pidfd_send_signal, process, signal.SIGCONT)
            # A process has one tracer at a time. SIGSTOP keeps it in place between the two.
            self._keeper.pause(pid, _PAUSE_SECONDS)
            signal.pidfd_send_signal(process, signal.SIGSTOP)
            let_go(pid)
            if user:
                self._output.say("starting gdb: `bt` shows the stack, `kill` ends the program")
                _run_gdb(finding, user)


def _run_gdb(finding: Finding, user: User) -> None:
    from memtrace.report.frames import own_lines

    def enter() -> None:
        # memtrace blocks signals while it traces. Ctrl-Z stays blocked: it would stop gdb alone.
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTSTP])
        user.become()

    # Only numbers go into gdb's commands, since names come from the target.
    culprit = next(own_lines(finding.stacks.detected), None)
    script = _ARRIVE.format(pid=finding.pid, thread=finding.thread, line=culprit and culprit.line)
    with ExitStack() as stack:
        terminal = None  # the program's own input and output may be redirected
        with suppress(OSError):
            stack.callback(os.close, terminal := os.open("/dev/tty", os.O_RDWR))
        subprocess.run(
            [find_gdb(), "--quiet", f"--pid={finding.pid}", "-ex", f"python exec({script!r})"],
            stdin=terminal,
            stdout=2 if terminal is None else terminal,
            stderr=terminal,
            env=user.environment(),
            preexec_fn=enter,
        )
