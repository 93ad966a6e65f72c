"""Hands a process that is held at an error over to gdb."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from memtrace.errors import MemtraceError

if TYPE_CHECKING:
    from memtrace.process.keeper.client import Keeper
    from memtrace.process.user import User
    from memtrace.report.model import Finding
    from memtrace.tracer.output import Output

_PAUSE_SECONDS = 10.0
# Runs in gdb: go to the thread that erred, and up to the user's own line.
_SELECT = """
for thread in gdb.selected_inferior().threads():
    if thread.ptid[1] == {thread}:
        thread.switch()
frame = gdb.newest_frame()
while frame and frame.find_sal().line != {line}:
    frame = frame.older()
if frame:
    frame.select()
"""


class Debugger:
    def __init__(self, user: User, output: Output) -> None:
        """Fails before the run if there is no gdb."""
        path = shutil.which("gdb")
        if path is None:
            raise MemtraceError("--gdb needs gdb; install it (apt install gdb)")
        self._gdb, self._user, self._output = path, user, output
        self.used = False

    def wants(self, finding: Finding) -> bool:
        return not self.used and not finding.probable and not self._output.suppresses(finding)

    def take_over(self, keeper: Keeper, finding: Finding) -> None:
        """Returns when gdb has ended. The process then runs on untraced, if it still lives."""
        self.used = True
        process = os.pidfd_open(finding.pid)
        try:
            # A process has one tracer at a time. SIGSTOP keeps it in place between the two.
            keeper.pause(finding.pid, _PAUSE_SECONDS)
            signal.pidfd_send_signal(process, signal.SIGSTOP)
            keeper.let_go(finding.pid)
            self._output.explain(finding)
            self._output.say("starting gdb: `bt` shows the stack, `kill` ends the program")
            self._run_gdb(finding)
        finally:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(process, signal.SIGCONT)
            os.close(process)

    def _run_gdb(self, finding: Finding) -> None:
        command = [self._gdb, "--quiet", f"--pid={finding.pid}"]
        command += [f"--eval-command={line}" for line in _commands(finding)]
        with ExitStack() as stack:
            # Ctrl-C is for gdb. A handler, unlike SIG_IGN, is not inherited.
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: 0))
            terminal = None  # the program's own input and output may be redirected
            with suppress(OSError):
                stack.callback(os.close, terminal := os.open("/dev/tty", os.O_RDWR))
            subprocess.run(
                command,
                stdin=terminal,
                stdout=2 if terminal is None else terminal,
                stderr=terminal,
                env=self._user.environment(),
                preexec_fn=self._user.become,
            )


def _commands(finding: Finding) -> list[str]:
    """Only numbers go in here, since names come from the target."""
    from memtrace.report.frames import own_lines

    culprit = next(own_lines(finding.stacks.detected), None)
    selection = _SELECT.format(thread=finding.thread or finding.pid, line=culprit and culprit.line)
    return [
        "python gdb.execute('handle SIGSTOP nostop noprint nopass', to_string=True)",
        "python gdb.execute('handle SIGCONT nostop noprint', to_string=True)",
        f"shell kill -CONT {finding.pid}",
        f"python exec({selection!r})",
        "frame",
    ]
