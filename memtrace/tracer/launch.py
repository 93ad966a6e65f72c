"""Runs a program under a source, from its first instruction to the report."""

from __future__ import annotations

import math
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.spawn import Command, NoPtraceError, Spawned
from memtrace.tracer import signals

if TYPE_CHECKING:
    from memtrace.tracer.tracer import Tracer

FORWARDED = (
    *signals.ENDING,
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
    *(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT),
)
GRACE_FOR_CHILDREN = 3.0


def run(
    keeper: Keeper,
    command: Command,
    make_tracer: Callable[[Spawned], Tracer],
    mode: Literal["run", "fence"] = "run",
) -> int:
    """`make_tracer` is called once the program exists, so its imports need not delay the start."""
    with signals.deferred(FORWARDED) as pending, closing_on_failure(keeper) as watch:
        spawned = keeper.launch(command)
        tracer = watch(make_tracer(spawned))
        status = follow(tracer, spawned.pid, pending)
    return conclude(tracer, mode, status)


def follow(tracer: Tracer, pid: int, pending: signals.Pending) -> int:
    """Trace until the program and its children have ended, and give its exit status."""
    tracer.expect_launched(pid)
    while (status := tracer.statuses[pid]) is None:
        tracer.step()
        for received in pending.take():
            pass_on(tracer.keeper, received)
    deadline = time.monotonic() + (
        math.inf if tracer.settings.wait_children else GRACE_FOR_CHILDREN
    )
    while tracer.followed and time.monotonic() < deadline:
        tracer.step()
        if any(received.si_signo in signals.ENDING for received in pending.take()):
            break
    tracer.finish("it outlived the program and was let go; --wait-children waits for it")
    if tracer.settings.only and not tracer.results.processes:
        tracer.results.gaps["no program matched --only"] = None
    return status


def pass_on(keeper: Keeper, received: signal.struct_siginfo) -> None:
    if not signals.reached_program_too(received) and received.si_pid != keeper.pid:
        keeper.forward_signal(received.si_signo)


def conclude(
    tracer: Tracer, mode: Literal["run", "fence", "attach", "inject", "sample"], status: int | None
) -> int:
    from memtrace.tracer import progress

    with progress.working(tracer.output, "reading symbols"):
        report = tracer.report()
    report.mode = mode
    return tracer.output.finish(report, status)


@contextmanager
def closing_on_failure(keeper: Keeper) -> Iterator[Callable[[Tracer], Tracer]]:
    """Whatever goes wrong, the processes are left running and as they were."""
    tracers: list[Tracer] = []

    def watch(tracer: Tracer) -> Tracer:
        tracers.append(tracer)
        return tracer

    # Each traced process takes descriptors. The keeper exists, so the program keeps its own limit.
    limits = _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        yield watch
    except NoPtraceError:  # the guard may start the program after all
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        raise
    finally:
        for tracer in tracers:
            tracer.abandon()
        keeper.close()
