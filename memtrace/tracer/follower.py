"""Answers the keeper's notices: which images begin and end as processes fork, exec and exit."""

from __future__ import annotations

import os
import signal
from typing import TYPE_CHECKING

from memtrace.analysis.events import loss_event
from memtrace.capture.source import UntraceableError
from memtrace.process import procfs
from memtrace.process.keeper.messages import (
    AnchorExiting,
    Executed,
    Exiting,
    Forked,
    Gone,
    Notice,
    Waiting,
)
from memtrace.tracer import endings, selection

if TYPE_CHECKING:
    from memtrace.tracer.traced import Traced
    from memtrace.tracer.tracer import Tracer

_STARTED_UNSEEN = "memtrace was too busy to see its start; a longer --max-pause gives it time"
ENDED_UNSEEN = "it ended before it could be traced"


class Follower:
    def __init__(self, tracer: Tracer) -> None:
        self.launched: int | None = None  # until its first exec
        self._tracer, self._keeper = tracer, tracer.keeper
        self._sharers: dict[int, Traced] = {}  # vfork children, with the image that they run in

    def answer(self, notice: Notice) -> None:
        """The events before it have been drained."""
        traced = self._tracer.traced.get(notice.pid)
        match notice:
            case Forked():
                self._on_fork(notice, traced or self._sharers.get(notice.pid))
            case Executed():
                self._on_exec(notice, traced)
            case Waiting() if traced:
                self._on_waiting(traced)
            case AnchorExiting() if traced:
                if not self._tracer.source.move_anchor(traced.image):
                    self._tracer.settle(traced)
                    self._tracer.apply(traced, loss_event(1))
            case Exiting() if traced:
                endings.at_exit(self._tracer, traced, notice)
            case Gone():
                self._on_gone(notice, traced)
        if not isinstance(notice, Gone):
            self._keeper.release(notice.hold)

    def let_go(self, pid: int, repeat_exec: bool = False) -> None:
        if pid == self.launched:  # that one is refused, not run
            return
        self._keeper.let_go(pid, repeat_exec)
        if pid not in self._tracer.statuses:
            self._tracer.followed.discard(pid)

    def _on_fork(self, notice: Forked, parent: Traced | None) -> None:
        tracer, child, held = self._tracer, notice.child, notice.hold.in_force
        tracer.followed.add(child)
        if not notice.pid:
            reason = "not traced: its parent was killed during the fork"
            tracer.results.add_gap(child, procfs.program(child), reason)
        if parent is None:
            return
        try:
            if notice.shares_memory:
                self._sharers[child] = parent
                if held and parent.image.pid in tracer.traced:
                    tracer.source.share(parent.image, child)
            elif held:
                # With other threads running on, the parent's table has moved past the fork.
                tracer.adopt(child, "fork", parent.named, parent, copy=notice.alone)
            else:
                self._require_traced(child)
                tracer.adopt(child, "attach", parent.named, parent)
        except UntraceableError as error:
            tracer.results.add_gap(child, parent.image.program, f"not traced: {error}")
        if traced := tracer.traced.get(child):
            traced.first_session = parent.first_session
            if not notice.hold.in_force:
                traced.start_afresh(whole=False)
                self._note_late_start(traced)

    def _on_exec(self, notice: Executed, before: Traced | None) -> None:
        tracer, pid, held = self._tracer, notice.pid, notice.hold.in_force
        self._unshare(pid)
        if before:
            tracer.end(before, replaced=True)
        first, program = pid == self.launched, procfs.program(pid)
        named = first or (before is not None and before.named and before.image.program == program)
        try:
            if not held:
                self._require_traced(pid)
            if procfs.runs_privileged_program(pid):
                self.let_go(pid, repeat_exec=held and os.geteuid() != 0)
                raise UntraceableError("it is setuid or has capabilities; check a plain copy of it")
            tracer.adopt(pid, "exec" if held else "attach", named)
        except UntraceableError as error:
            if first:
                os.kill(pid, signal.SIGKILL)  # it has not run an instruction yet
                raise UntraceableError(f"cannot check {program}: {error}") from None
            if not program or selection.is_picked([program], tracer.settings):
                tracer.results.add_gap(pid, program, f"not traced: {error}")
        if first:
            self.launched = None
        if (traced := tracer.traced.get(pid)) and not notice.hold.in_force:
            self._note_late_start(traced)

    def _note_late_start(self, traced: Traced) -> None:
        if traced.image.origin != "attach":  # the hold ran out while the probes were being set
            self._tracer.settle(traced)
        traced.image.gaps.append(_STARTED_UNSEEN)

    def _on_waiting(self, traced: Traced) -> None:
        tracer, image = self._tracer, traced.image
        if tracer.debugger and tracer.debugger.wants(image.pid):
            image.gaps.append("it was handed to gdb, and not traced from then on")
            tracer.end(traced, running=True)
            tracer.debugger.take_over(image.pid, self.let_go)
        elif traced.modules_checked != len(image.modules):
            traced.modules_checked = len(image.modules)
            # A preloaded sanitizer shows only once the libraries are in.
            if reason := selection.reason_to_let_go(image):
                image.gaps.append(f"not traced: {reason}")
                tracer.end(traced, running=True)
                self.let_go(image.pid)

    def _on_gone(self, notice: Gone, traced: Traced | None) -> None:
        self._unshare(notice.pid)
        self._tracer.followed.discard(notice.pid)
        # A later process may come by the same pid.
        if self._tracer.statuses.get(notice.pid, 0) is None:
            self._tracer.statuses[notice.pid] = notice.status
        if traced:
            endings.without_scan(self._tracer, traced, notice.status, notice.crashed)

    def _require_traced(self, pid: int) -> None:
        """A process that was not held may be gone, and its pid another's."""
        if not self._keeper.is_traced(pid):
            raise UntraceableError(ENDED_UNSEEN)

    def _unshare(self, pid: int) -> None:
        if self._sharers.pop(pid, None):
            self._tracer.source.unshare(pid)
