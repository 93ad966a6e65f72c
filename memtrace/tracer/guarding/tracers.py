"""How following processes differs under the guard."""

import math
import struct
import time
from contextlib import suppress

from memtrace.capture.guard.family import SILENT
from memtrace.capture.guard.link import Link
from memtrace.capture.guard.protocol import EXIT_REGISTERS
from memtrace.capture.guard.source import GuardSource
from memtrace.capture.guard.switchboard import Greeting
from memtrace.capture.ring.reader import Note
from memtrace.capture.source import UntraceableError
from memtrace.process import procfs
from memtrace.process.keeper.messages import Exiting, Hold, Notice, ThreadState
from memtrace.process.x86_64 import Registers
from memtrace.tracer.traced import Traced
from memtrace.tracer.tracer import Tracer

# The guard records everything from its start, as if the process had been held for memtrace.
_AS_IF_HELD = Hold((), math.inf)
_SECONDS_FOR_CHILDREN = 2.0
_SECONDS_FOR_THREADS = 0.1  # a thread that has been joined is listed for a moment longer
_SECONDS_BETWEEN_ROLL_CALLS = 0.02


class TracerWithStops(Tracer):
    source: GuardSource

    def expect_launched(self, pid: int) -> None:
        """It is running already."""
        self.statuses[pid] = None
        self.followed.add(pid)
        try:
            self.adopt(pid, "exec", named=True)
        except UntraceableError as error:
            self.results.add_gap(pid, procfs.program(pid), f"not traced: {error}")

    def serve(self, notice: Notice) -> None:
        if isinstance(notice, Exiting) and (traced := self.traced.get(notice.pid)):
            self.drain()
            if notice.crashed:
                self.source.before_scan(traced.image)  # the guard had no chance to check the heap
            elif notice.pid not in self.source.links:
                traced.record.exit_status = notice.status
                traced.image.gaps += [SILENT] * traced.leaks_count
                self.end(traced)
        super().serve(notice)


class TracerWithoutStops(Tracer):
    """Where ptrace is forbidden, each guard reports for itself, and waits at exit for the scan."""

    source: GuardSource
    _first = 0
    _first_has_greeted = False
    _next_roll_call = 0.0

    def expect_launched(self, pid: int) -> None:
        self._first = pid
        self.statuses[pid] = None
        self.followed.add(pid)

    def step(self) -> None:
        super().step()
        self._welcome_newcomers()
        for link in list(self.source.links.values()):
            if link.exit and not self._should_wait(link, link.exit):
                self._scan_at_exit(link, link.exit)
        self.followed |= self.source.family.take_announced()
        if time.monotonic() >= self._next_roll_call:
            self._next_roll_call = time.monotonic() + _SECONDS_BETWEEN_ROLL_CALLS
            self._call_the_roll()

    def finish(self, gap: str | None = None) -> None:
        self._welcome_newcomers()
        self.drain()
        for traced in list(self.traced.values()):
            self.source.before_scan(traced.image)
            self._end_unscanned(traced, "it outlived the program, and ptrace is not permitted")
        if not self._first_has_greeted:
            self.results.add_gap(self._first, "", SILENT)
        self.results.gaps |= dict.fromkeys(self.source.family.gaps())
        super().finish(gap)

    def _welcome_newcomers(self) -> None:
        for greeting in self.source.greetings():
            self.source.family.hear_greeting(greeting)
            self._first_has_greeted |= greeting.pid == self._first
            self._welcome(greeting)
            self.source.link(greeting)

    def _welcome(self, greeting: Greeting) -> None:
        pid = greeting.pid
        self.followed.add(pid)
        self.drain()
        before = self.traced.get(greeting.parent or pid)
        named = bool(before and before.named) or (pid == self._first and not before)
        if before and not greeting.parent:
            named &= before.image.program == procfs.program(pid)
            self.end(before, replaced=True)
        self.lent_memory = greeting.memory.fileno() if greeting.memory else None
        try:
            # The parent's table has moved on, so a child's starts empty.
            self.adopt(pid, "fork" if greeting.parent else "exec", named)
        except UntraceableError as error:
            self.results.add_gap(pid, procfs.program(pid), f"not traced: {error}")

    def _should_wait(self, link: Link, exit_note: Note) -> bool:
        waited = (time.monotonic_ns() - exit_note.time) / 1e9
        pid = link.image.pid
        if self.source.family.awaits_child_of(pid) and waited < _SECONDS_FOR_CHILDREN:
            return True
        return waited < _SECONDS_FOR_THREADS and len(_live_threads(pid)) > 1

    def _scan_at_exit(self, link: Link, exit_note: Note) -> None:
        pid, status = link.image.pid, exit_note.first & 255
        threads = _live_threads(pid)
        with suppress(struct.error):
            if len(threads) == 1:
                values = struct.unpack(f"{len(EXIT_REGISTERS)}q", exit_note.payload)
                registers = Registers(**dict(zip(EXIT_REGISTERS, values, strict=True)))
                state = ThreadState(threads[0], registers, b"")
                self.serve(Exiting(pid, _AS_IF_HELD, status, False, [state]))
                return
        self.traced[pid].record.exit_status = status
        self._end_unscanned(self.traced[pid], "other threads ran on, and ptrace is not permitted")

    def _call_the_roll(self) -> None:
        dead = [pid for pid in self.followed - {self._first} if not procfs.live_thread(pid)]
        if dead:
            self._welcome_newcomers()
            self.drain()
        for pid in dead:
            self.followed.discard(pid)
            if traced := self.traced.get(pid):
                self._end_unscanned(traced, "it ended without calling exit")

    def _end_unscanned(self, traced: Traced, reason: str) -> None:
        if traced.leaks_count:
            traced.image.gaps.append(f"{reason}, so no leak scan was made")
        self.end(traced)


def _live_threads(pid: int) -> list[int]:
    return [thread for thread in procfs.threads(pid) if "VmSize" in procfs.status(thread)]
