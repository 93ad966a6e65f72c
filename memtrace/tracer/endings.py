"""The last look at a process: at its exit, after its death, or when tracing stops."""

from __future__ import annotations

import signal
import time
from typing import TYPE_CHECKING

from memtrace.process import procfs
from memtrace.tracer import progress
from memtrace.tracer.scanning.scan import Scanner

if TYPE_CHECKING:
    from memtrace.process.keeper.messages import Exiting
    from memtrace.tracer.traced import Traced
    from memtrace.tracer.tracer import Tracer

_SCAN_ATTEMPTS = 3
_BETWEEN_ATTEMPTS = 0.05
_HEAP_THAT_NEEDS_AN_ALLOCATOR_KB = 2048


def at_exit(tracer: Tracer, traced: Traced, notice: Exiting) -> None:
    image, source, thread = traced.image, tracer.source, notice.threads[0].thread
    traced.record.exit_status = notice.status
    if tracer.descriptors:
        tracer.descriptors.at_exit(image, thread, notice.crashed)
    if notice.crashed:
        without_scan(tracer, traced, notice.status, crashed=True)
        return
    if tracer.settings.heap:
        _check_allocator_was_seen(tracer, traced, thread)
        try:
            source.before_scan(image)
            with progress.working(tracer.output, "scanning the heap") as advance:
                scanner = Scanner(
                    image, traced.ledger, notice.threads, source.sees_every_block, True
                )
                scan = scanner.judge_stopped(advance)
        except ProcessLookupError:
            without_scan(tracer, traced, notice.status, crashed=False)
            return
        tracer.on_scan(traced, scan)
    tracer.end(traced)


def without_scan(tracer: Tracer, traced: Traced, status: int, crashed: bool) -> None:
    traced.record.exit_status = status
    if crashed:
        traced.ledger.heap.doubt_last_unknown_free()
    how = f"was killed by {_signal_name(status - 128)}" if crashed else "ended unseen"
    traced.add_leak_gap(f"it {how}, so no leak scan was made")
    tracer.end(traced)


def scan_running(tracer: Tracer, pid: int) -> None:
    """The process may turn out to have ended, or to have become another image."""
    for attempts_left in reversed(range(_SCAN_ATTEMPTS)):
        tracer.serve_notices()  # it may be exiting, or waiting for a vfork child that we hold
        if (traced := tracer.traced.get(pid)) is None or not tracer.settings.heap:
            return
        with progress.working(tracer.output, "scanning the heap"):
            scan = tracer.scanner.scan(traced)
        if scan:
            tracer.on_scan(traced, scan)
            _check_allocator_was_seen(tracer, traced, pid)
            return
        if attempts_left:
            time.sleep(_BETWEEN_ATTEMPTS)
        else:
            traced.add_leak_gap("it did not stop within --max-pause, so no leak scan was made")


def _check_allocator_was_seen(tracer: Tracer, traced: Traced, thread: int) -> None:
    """A program may link the C library and yet use a stripped allocator of its own."""
    ledger = traced.ledger
    silent = not traced.inherited_until and not any(table.allocations for table in ledger.tables)
    large = procfs.kilobytes(thread, "RssAnon") > _HEAP_THAT_NEEDS_AN_ALLOCATOR_KB
    unseen = not traced.image.allocators or (ledger.heap.whole and silent and large)
    if unseen and tracer.source.name == "probes":
        traced.image.gaps.append("its allocator was not recognised; name it in --allocator")


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
