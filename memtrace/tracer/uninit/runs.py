"""Runs the command, one run at a time, and compares each run with the first."""

import math
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from memtrace.analysis.bisect_sites import Divergence, Plan
from memtrace.errors import MemtraceError
from memtrace.report.wording import duration
from memtrace.tracer import signals
from memtrace.tracer.uninit.board import Board, Log
from memtrace.tracer.uninit.compared import ComparedFile
from memtrace.tracer.uninit.recordings import CHUNK, Comparison, Recording
from memtrace.tracer.uninit.replay import Input
from memtrace.tracer.uninit.warden import Ending, Start, Streams, Warden

Sink = Callable[[bytes], None]

_POLL_MS = 50
_LONGEST_STEP = 0.25  # a longer one means that the job was suspended
_PATIENT, _HURRIED = (3.0, 10), (0.3, 3)  # seconds, and multiples of a usual run


class InterruptError(Exception):
    def __init__(self, received: signal.struct_siginfo) -> None:
        self.number = received.si_signo
        self.reached_program = signals.reached_program_too(received)


class Runner:
    def __init__(
        self,
        start: Start,
        board: Path,
        compared: list[ComparedFile],
        timeout: float | None,
        pending: signals.Pending,
    ) -> None:
        self.count = 0
        self._start = start
        self._board = board
        self._compared = compared
        self._timeout = timeout
        self._pending = pending
        self._input = Input(board.parent)
        self._outputs = [Recording(name, board.parent) for name in ("stdout", "stderr")]
        self._first_status = 0
        self._first_left_processes = False
        self._first_seconds = self._usual_seconds = 0.0

    def first(self) -> tuple[Ending, Log]:
        """With zeros. Its output is shown and recorded."""
        sinks = [self._showing(*pair) for pair in enumerate(self._outputs, 1)]
        ending, log, self._first_seconds = self._run(Plan(), sinks, self._timeout or math.inf)
        if ending.status is None:
            raise MemtraceError("the first run did not end in time; raise --timeout")
        self._first_status, self._first_left_processes = ending.status, ending.left_processes
        for file in self._compared:
            file.keep_result()
        return ending, log

    def again(self, plan: Plan, hurried: bool) -> tuple[Divergence | None, Log]:
        for file in self._compared:
            file.reset()
        comparisons = [Comparison(recording) for recording in self._outputs]
        # The first run may have waited for a person, or for a cold disk.
        seconds, multiple = _HURRIED if hurried else _PATIENT
        limit = self._timeout or seconds + multiple * (self._usual_seconds or self._first_seconds)
        ending, log, took = self._run(plan, [each.add for each in comparisons], limit)
        status, first = ending.status, _describe(self._first_status)
        if status is None or ending.left_processes > self._first_left_processes:
            return Divergence("exit status", first, f"hangs ({duration(took)})", hung=True), log
        second = _describe(status)
        ended = Divergence("exit status", first, second) if first != second else None
        if ended and (os.WIFSIGNALED(status) or os.WIFSIGNALED(self._first_status)):
            return ended, log  # output that a crash has cut short says less
        parts: list[Comparison | ComparedFile] = [*comparisons, *self._compared]
        divergence = next(filter(None, (part.divergence() for part in parts)), ended)
        if not divergence:
            self._usual_seconds = max(self._usual_seconds, took)
        return divergence, log

    def _run(self, plan: Plan, sinks: list[Sink], limit: float) -> tuple[Ending, Log, float]:
        self._check_signals()
        self.count += 1
        with ExitStack() as stack:
            board = Board(self._board, plan, self._start.command.user)
            stack.callback(board.close)
            (out, their_out), (err, their_err) = self._pipe(), self._pipe()
            stack.callback(os.close, out)
            stack.callback(os.close, err)
            their_in, feed = self._pipe() if self._input.is_stream else (None, None)
            streams = Streams(their_in, their_out, their_err)
            self._input.begin(feed)
            stack.callback(self._input.end, self.count == 1)
            warden = Warden(self._start, streams, [out, err, *self._input.descriptors])
            for descriptor in filter(None, streams):
                os.close(descriptor)
            outputs = {out: sinks[0], err: sinks[1]}
            try:
                seconds = self._serve(warden, outputs, limit)
            except InterruptError as interrupt:
                warden.pass_on(0 if interrupt.reached_program else interrupt.number)
                with suppress(InterruptError):
                    self._serve(warden, outputs, math.inf)
                raise
            finally:
                ending = warden.finish()
            self._check_signals()  # Ctrl-C reaches the program too, and is no difference
            for descriptor, sink in outputs.items():
                os.set_blocking(descriptor, False)
                with suppress(BlockingIOError):
                    while data := os.read(descriptor, CHUNK):
                        sink(data)
            return ending, board.read(), seconds

    def _pipe(self) -> tuple[int, int]:
        ends, user = os.pipe(), self._start.command.user
        if user.is_other:  # or it could not open /dev/stdout
            os.fchown(ends[0], user.uid, user.gid)
        return ends

    def _serve(self, warden: Warden, outputs: dict[int, Sink], limit: float) -> float:
        """Until the run ends or its time is up. Returns how long that was."""
        seconds, before = 0.0, time.monotonic()
        while seconds < limit:
            self._check_signals()
            awaited = self._input.awaited()
            poller = select.poll()
            for descriptor in (warden.connection.fileno(), *outputs):
                poller.register(descriptor, select.POLLIN)
            if awaited:
                poller.register(*awaited)
            ready = dict(poller.poll(_POLL_MS))
            now = time.monotonic()
            seconds, before = seconds + min(now - before, _LONGEST_STEP), now
            if warden.connection.fileno() in ready:
                break
            if awaited and awaited[0] in ready:
                self._input.serve()
            for descriptor in [each for each in outputs if each in ready]:
                if data := os.read(descriptor, CHUNK):
                    outputs[descriptor](data)
                else:
                    del outputs[descriptor]
        return seconds

    def _check_signals(self) -> None:
        for received in self._pending.take():
            raise InterruptError(received)

    def _showing(self, descriptor: int, recording: Recording) -> Sink:
        poller = select.poll()
        poller.register(descriptor, select.POLLOUT)

        def sink(data: bytes) -> None:
            recording.add(data)
            rest = memoryview(data)
            with suppress(OSError):  # the reader has seen enough
                while rest:  # in pieces that cannot block, so that signals are still heard
                    if poller.poll(_POLL_MS):
                        with suppress(BlockingIOError):
                            rest = rest[os.write(descriptor, rest[: select.PIPE_BUF]) :]
                    else:
                        self._check_signals()

        return sink


def _describe(status: int) -> str:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        return f"killed by signal {number} ({signal.strsignal(number)})"
    return str(os.WEXITSTATUS(status))
