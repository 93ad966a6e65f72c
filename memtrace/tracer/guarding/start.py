"""Starts the program first and imports the rest while it runs; its ring takes up the wait."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from memtrace.capture.guard.launch import GuardLaunch
from memtrace.capture.guard.library import SONAME
from memtrace.capture.guard.settings import Settings as GuardSettings
from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.messages import Executed
from memtrace.process.keeper.spawn import Command, Spawned
from memtrace.tracer import attach, launch
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings

if TYPE_CHECKING:
    from memtrace.tracer.tracer import Tracer


def run_with_guard(
    command: Command, settings: Settings, output: Output, guard_settings: GuardSettings
) -> int:
    _refuse_what_needs_probes(settings)
    guard_settings.values.setdefault("depth", settings.depth)
    keeper = Keeper()
    guard = GuardLaunch(guard_settings, holds_errors=settings.gdb, fds=settings.fds)

    def make_tracer(spawned: Spawned) -> Tracer:
        if spawned.traced:
            _let_it_start(keeper)
        from memtrace.capture.guard.source import GuardSource
        from memtrace.tracer.guarding.tracers import TracerWithoutStops, TracerWithStops

        kind = TracerWithStops if spawned.traced else TracerWithoutStops
        tracer = kind(GuardSource(guard, spawned.traced), keeper, output, settings)
        tracer.results.began = guard.began
        return tracer

    command = guard.prepare(command)
    return launch.run(keeper, command, make_tracer, "fence" if guard_settings.fences else "run")


def _let_it_start(keeper: Keeper) -> None:
    for notice in keeper.notices(10):
        if isinstance(notice, Executed):
            keeper.release(notice.hold)
        else:
            raise MemtraceError("the program was killed before it could start")
        return


def _refuse_what_needs_probes(settings: Settings) -> None:
    if settings.allocators or settings.mmap:
        option = "--mmap" if settings.mmap else "--allocator"
        raise MemtraceError(f"{option} does not work with the guard; it needs eBPF, and so root")


def has_guard(pid: int) -> bool:
    return f"/{SONAME}".encode() in procfs.read(procfs.live_thread(pid) or pid, "maps")


def attach_to_guard(
    pids: Sequence[int], duration: float | None, settings: Settings, output: Output
) -> int:
    if plain := [pid for pid in pids if not has_guard(pid)]:
        raise MemtraceError(f"process {plain[0]} has no guard, unlike others; attach to it apart")
    _refuse_what_needs_probes(settings)
    keeper = Keeper(settings.max_pause)
    from memtrace.capture.guard.paired import PairedSource
    from memtrace.tracer.tracer import Tracer

    tracer = Tracer(PairedSource(), keeper, output, settings)
    return attach.attach(keeper, pids, duration, lambda: tracer)
