"""Traces processes that are already running, until the time is up or they end."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.keeper.client import Keeper, KeeperGoneError
from memtrace.process.user import user_of
from memtrace.tracer import signals
from memtrace.tracer.launch import closing_on_failure, conclude

if TYPE_CHECKING:
    from memtrace.tracer.traced import Traced
    from memtrace.tracer.tracer import Tracer

_MOST_CHILDREN_NAMED = 8
_TIME_TO_BECOME_A_DAEMON = 1.0


def check_targets(pids: Sequence[int]) -> None:
    for pid in pids:
        status = procfs.status(pid)
        if not status:
            raise MemtraceError(f"there is no process {pid}; find its PID with pgrep or ps")
        if (process := int(status["Tgid"])) != pid:
            raise MemtraceError(f"{pid} is a thread; attach to its process, {process}")
        if pid == os.getpid():
            raise MemtraceError(f"process {pid} is memtrace itself; name another")
        if procfs.live_thread(pid) is None:
            raise MemtraceError(f"process {pid} has no heap: it has exited, or is a kernel thread")


def attach(
    keeper: Keeper,
    pids: Sequence[int],
    duration: float | None,
    make_tracer: Callable[[], Tracer],
    mode: Literal["attach", "inject"] = "attach",
) -> int:
    from memtrace.tracer import progress

    with signals.deferred(signals.ENDING) as pending, closing_on_failure(keeper) as watch:
        tracer = watch(make_tracer())
        begin(tracer, pids)
        deadline = time.monotonic() + (math.inf if duration is None else duration)
        with progress.live_table(tracer.output) as view:
            while has_targets(tracer) and time.monotonic() < deadline and not pending.take():
                tracer.step()
                if view.due():
                    view.show(tracer.report(on_screen=True))
        tracer.finish()
    # Of several processes, none's status stands for the whole.
    return conclude(tracer, mode, tracer.statuses.get(pids[0]) if len(pids) == 1 else None)


def begin(tracer: Tracer, pids: Sequence[int]) -> None:
    """Attach to each, and say so once events flow."""
    first = pids[0]
    pids = [pid for pid in pids if pid in tracer.followed or _attach_unless_ended(tracer, pid)]
    if not pids:
        raise MemtraceError(f"process {first} has exited")
    tracer.serve_notices()
    names = ", ".join(f"{pid} ({procfs.program(procfs.live_thread(pid) or pid)})" for pid in pids)
    tracer.output.say(f"tracing {names}; Ctrl-C ends it")
    missed = [
        child for pid in pids for child in procfs.children(pid) if child not in tracer.followed
    ]
    if missed := [child for child in missed if child != os.getpid() and procfs.live_thread(child)]:
        shown = " ".join(map(str, missed[:_MOST_CHILDREN_NAMED]))
        more = f" and {len(missed) - _MOST_CHILDREN_NAMED} more" * (
            len(missed) > _MOST_CHILDREN_NAMED
        )
        note = f"children that were already running are not traced: {shown}{more}; name them too"
        tracer.output.say(note)
        tracer.results.notes[note] = None


def _attach_unless_ended(tracer: Tracer, pid: int) -> bool:
    """A worker that ends meanwhile is a gap, and no reason to leave the others unchecked."""
    from memtrace.capture.source import UntraceableError

    is_seized = False
    try:
        tracer.keeper.attach(pid)
        is_seized = True
        if user := user_of(pid):
            tracer.output.attached_to(pid, user)
        tracer.attach(pid)
    except MemtraceError as error:
        if isinstance(error, KeeperGoneError) and not is_seized:
            raise MemtraceError(f"process {pid} was in an exec; attach to it again") from None
        fate = tracer.keeper.fate(pid)
        if fate == "executed":  # the new program is taken up at its notice
            return True
        if fate == "ended" or procfs.live_thread(pid) is None:
            tracer.results.add_gap(pid, "", "it ended before it could be traced")
            return False
        if isinstance(error, UntraceableError):
            raise MemtraceError(f"cannot check process {pid}: {error}") from None
        raise
    return True


def has_targets(tracer: Tracer) -> bool:
    """A target that turns into a daemon lives on in its fork."""
    running = None in tracer.statuses.values() and bool(tracer.followed)
    return running or any(_may_be_daemon(traced) for traced in tracer.traced.values())


def _may_be_daemon(traced: Traced) -> bool:
    """A daemon starts a session of its own, just after its fork."""
    if not traced.named or time.monotonic() - traced.born < _TIME_TO_BECOME_A_DAEMON:
        return traced.named
    return procfs.session(traced.image.pid) != traced.first_session
