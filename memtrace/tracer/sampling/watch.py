"""Runs `memtrace sample` from start to end: signals, saved reports and the server."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from memtrace.capture.gate.sample import SampleSource
from memtrace.capture.probes.compiler import Compilation
from memtrace.capture.probes.features import require_probes
from memtrace.capture.probes.program import Program
from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.spawn import Command
from memtrace.tracer import attach, launch, progress, signals
from memtrace.tracer.output import Output
from memtrace.tracer.sampling.pace import Pace
from memtrace.tracer.sampling.plan import Plan
from memtrace.tracer.sampling.sampler import Sampler
from memtrace.tracer.settings import Settings

if TYPE_CHECKING:
    from memtrace.tracer.sampling.server import Server

_SMALL_RING, _LARGE_RING = 8 << 20, 32 << 20
_PATIENCE_AT_LAUNCH = 5.0  # seconds for which a launched program waits for its gate


def sample(target: Command | Sequence[int], plan: Plan, settings: Settings, output: Output) -> int:
    require_probes()
    ring_bytes = _LARGE_RING if plan.sample_bytes < Plan.sample_bytes else _SMALL_RING
    program = Program(Compilation("heap.c", ["on_probe"], settings.depth), ring_bytes)
    launching = isinstance(target, Command)
    keeper = Keeper(max(settings.max_pause, _PATIENCE_AT_LAUNCH * launching))
    wanted = launch.FORWARDED if launching else (*signals.ENDING, signal.SIGUSR1)
    with signals.deferred(wanted) as pending, launch.closing_on_failure(keeper) as watch:
        source = SampleSource(program, keeper, plan.sample_bytes)
        watch(sampler := Sampler(source, keeper, output, settings, plan))
        loop = _Loop(sampler, plan, pending)
        if isinstance(target, Command):
            loop.launch(target)
        else:
            attach.begin(sampler, target)
        loop.run()
        sampler.finish()
        return launch.conclude(
            sampler, "sample", next(filter(None, sampler.statuses.values()), None)
        )


class _Loop:
    def __init__(self, sampler: Sampler, plan: Plan, pending: signals.Pending) -> None:
        self._sampler, self._plan, self._pending = sampler, plan, pending
        self._launched: int | None = None
        self._next_save = time.monotonic() + plan.interval
        self._answers = Pace(0.1, time.thread_time)  # however often the server is asked
        self._server: Server | None = None
        if plan.listen:
            from memtrace.tracer.sampling import server

            self._server = server.Server(*plan.listen)
            self._server.start(sampler.report())
            sampler.output.say(f"serving {self._server.url}/metrics and /debug/pprof/heap")

    def launch(self, command: Command) -> None:
        sampler = self._sampler
        self._launched = pid = sampler.keeper.launch(command._replace(needs_ptrace=True)).pid
        sampler.expect_launched(pid)
        for notice in sampler.keeper.notices(_PATIENCE_AT_LAUNCH):
            sampler.serve(notice)
        sampler.output.say(f"tracing {pid} ({command.arguments[0]})")

    def run(self) -> None:
        sampler = self._sampler
        sampler.look()
        deadline = time.monotonic() + (self._plan.duration or math.inf)
        with progress.live_table(sampler.output) as view:
            while self._has_work() and time.monotonic() < deadline and self._take_signals():
                sampler.step()
                # A launched program owns the terminal.
                if view.due() and not self._launched:
                    view.show(sampler.report(on_screen=True))
                if time.monotonic() >= self._next_save:
                    self._save()
                if self._server and self._server.wants_report:
                    self._answer(self._server)

    def _has_work(self) -> bool:
        return attach.has_targets(self._sampler) or bool(self._launched and self._sampler.traced)

    def _take_signals(self) -> bool:
        """Returns whether to go on."""
        for received in self._pending.take():
            if received.si_signo in (signal.SIGUSR1, signal.SIGTERM):
                self._sampler.look()
                self._save()  # now, since SIGKILL may follow before the last scan is done
            if received.si_signo == signal.SIGUSR1:
                continue
            if self._launched and self._sampler.statuses[self._launched] is None:
                launch.pass_on(self._sampler.keeper, received)
            elif received.si_signo in signals.ENDING:
                return False
        return True

    def _save(self) -> None:
        if self._sampler.output.paths:
            self._sampler.output.save(self._sampler.report())
        self._next_save = time.monotonic() + self._plan.interval

    def _answer(self, server: Server) -> None:
        if not self._answers.due:
            server.publish(None)
            return
        with self._answers.turn(0, longest_wait=self._plan.interval):
            server.publish(self._sampler.output.publish(self._sampler.report()))
