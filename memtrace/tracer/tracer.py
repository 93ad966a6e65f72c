"""The loop that follows processes, feeds their events to their tables, and scans them."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from memtrace.analysis.events import Events
from memtrace.capture.image import Image, Origin
from memtrace.capture.source import Source, UntraceableError
from memtrace.process import procfs
from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.messages import (
    AnchorExiting,
    Executed,
    Exiting,
    Forked,
    Gone,
    Notice,
    Waiting,
)
from memtrace.process.modules import ElfFiles
from memtrace.report.model import Finding, Report
from memtrace.tracer import bad_frees, coverage, progress, selection
from memtrace.tracer.assemble import MOST_SITES_SAVED, SITES_ON_SCREEN, assemble
from memtrace.tracer.debugger import Debugger
from memtrace.tracer.descriptors import DescriptorChecker
from memtrace.tracer.drafts import draft_of_fault
from memtrace.tracer.naming import Namer
from memtrace.tracer.output import Output
from memtrace.tracer.pauses import RunningScanner
from memtrace.tracer.results import Results
from memtrace.tracer.scan import Scan, Scanner
from memtrace.tracer.settings import Settings
from memtrace.tracer.traced import Traced

_LARGE_DRAIN = 20_000  # events; after as many, more are surely waiting
_BUSY_EVENTS_PER_SECOND = 100_000
_WARM_UP = 0.05
_SCAN_ATTEMPTS = 3
_LONGEST_SETTLING = 0.5
_HEAP_THAT_NEEDS_AN_ALLOCATOR_KB = 2048
_STARTED_UNSEEN = "memtrace was too busy to see its start; a longer --max-pause gives it time"


class Tracer:
    def __init__(self, source: Source, keeper: Keeper, output: Output, settings: Settings) -> None:
        self.source, self.keeper, self.output, self.settings = source, keeper, output, settings
        self.results = Results(settings.heap)
        self.namer = Namer(self.results.stacks, settings.debug_folders)
        self.traced: dict[int, Traced] = {}  # by pid
        self.followed: set[int] = set()  # the keeper's processes, whether traced or not
        self.statuses: dict[int, int | None] = {}  # of the processes that the user named
        self.scanner = RunningScanner(keeper, source, self.drain, settings.max_pause)
        self.on_scan: Callable[[Traced, Scan], None] = self._add_scan
        self._debugger = debugger = Debugger(keeper, output) if settings.gdb else None
        self.on_fault: Callable[[Finding], None] = debugger.note if debugger else output.announce
        self._descriptors = DescriptorChecker(self) if settings.fds else None
        self._files = ElfFiles()
        self._pools = coverage.PoolSearch(settings.allocators)
        self._sharers: dict[int, Traced] = {}  # vfork children, with the image that they run in
        self._launched: int | None = None  # until its first exec
        self._settling: set[Image] = set()
        self._last_drain = 0
        self._rate_window = (time.monotonic(), 0)
        self._hint = source.hint_when_busy

    def expect_launched(self, pid: int) -> None:
        self._launched = pid
        self.statuses[pid] = None
        self.followed.add(pid)

    def attach(self, pid: int) -> None:
        """The keeper has seized it. Raises UntraceableError."""
        self.statuses[pid] = None
        self.followed.add(pid)
        self.adopt(pid, "attach", named=True)

    def step(self) -> None:
        """Wait briefly, then serve whatever has happened."""
        busy = self.source.drain_when_busy * (self._last_drain < _LARGE_DRAIN)
        wait = busy if self._last_drain else self.source.drain_when_idle
        wake_on = self.source.wake_on + (self._descriptors.wake_on if self._descriptors else ())
        for notice in self.keeper.notices(wait, wake_on):
            self.serve(notice)
        self._last_drain = self.drain()
        self._watch_rate()
        if self._descriptors:
            self._descriptors.tick()

    def drain(self) -> int:
        count = 0
        for image, events in self.source.drain():
            count += len(events)
            if self._descriptors:
                self._descriptors.overhear(image, events)
            traced = self.traced.get(image.pid)
            if traced and traced.image is image and image not in self._settling:
                self.apply(traced, events)
        for traced in self.traced.values():
            if traced.image.faults:
                self._collect_faults(traced)
        self._rate_window = self._rate_window[0], self._rate_window[1] + count
        if self._descriptors:
            self._descriptors.drain()
        return count

    def apply(self, traced: Traced, events: Events) -> None:
        if not self.settings.heap:
            return
        traced.ledger.apply(events, len(self.results.stacks))
        self._collect_faults(traced)
        self._extend_history()

    def finish(self, gap: str | None = None) -> None:
        """Scan the processes that still run, and let go of all. Each gets `gap`, if given."""
        for pid in list(self.traced):
            self._finish_running(pid, gap)
        for traced in list(self.traced.values()):  # born since
            traced.image.gaps += [gap] if gap and traced.leaks_count else []
            self.end(traced, running=True)
        self.source.close()
        if self._descriptors:
            self._descriptors.close()
        self.results.gaps |= dict.fromkeys(self.source.gaps)
        self.keeper.close()

    def abandon(self) -> None:
        """Leave every process as it was, after a failure."""
        for traced in list(self.traced.values()):
            with suppress(Exception):  # nothing may keep us from the next one
                self.source.end(traced.image, running=True)
        self.traced.clear()
        self.keeper.close()

    def report(self, on_screen: bool = False) -> Report:
        """So far. `on_screen` leaves out all but the largest sites."""
        results = self.results.copy()
        for traced in self.traced.values():
            results.add_image(traced)
            self._pools.look_in(module.elf for module in traced.image.modules)
        results.gaps |= dict.fromkeys(self._pools.gaps())
        saved = not on_screen and (self.output.paths or self.output.verbose)
        return assemble(
            results, self.namer, self.source, MOST_SITES_SAVED if saved else SITES_ON_SCREEN
        )

    def adopt(
        self,
        pid: int,
        origin: Origin,
        named: bool,
        parent: Traced | None = None,
        copy: bool = False,
    ) -> None:
        """Begin to trace a process. Raises UntraceableError."""
        try:
            image = Image(
                pid, origin, self._files, self.results.stacks, parent.image if parent else None
            )
        except PermissionError:
            raise UntraceableError(
                "its memory may not be read; that takes CAP_SYS_PTRACE"
            ) from None
        except OSError:
            raise UntraceableError("it ended before it could be traced") from None
        try:
            if reason := selection.reason_to_let_go(image):
                self._let_go(pid)
                raise UntraceableError(reason)
            if not selection.is_picked(image, self.settings):
                image.memory.close()
                return
            # Where a hold can run out, the loader may go on before the allocator is probed.
            whole = origin == "exec" and self.keeper.holds_for_ever
            traced = Traced(image, self.source, whole, parent if copy else None)
            self.source.begin(image)
        except UntraceableError:
            image.memory.close()
            raise
        traced.named = named
        traced.leaks_count = named or selection.leaks_count(image, self.settings)
        self.traced[pid] = traced
        if self._descriptors:
            self._descriptors.begin(traced)
        if (
            origin == "attach"
            and self.source.sees_every_block
            and not self.source.takes_earlier_blocks
        ):
            self._settle(image)

    def end(self, traced: Traced, running: bool = False, replaced: bool = False) -> None:
        if self._descriptors:
            self._descriptors.end(traced.image, running, replaced)
        del self.traced[traced.image.pid]
        self.source.end(traced.image, running)
        self._collect_faults(traced)
        self._pools.look_in(module.elf for module in traced.image.modules)
        if traced.image.perf_map:  # a JVM writes it last thing
            traced.image.perf_map.find_file()
        self.results.add_image(traced, replaced)
        traced.image.memory.close()
        traced.image.parent = None

    def serve(self, notice: Notice) -> None:
        self.drain()
        traced = self.traced.get(notice.pid)
        match notice:
            case Forked():
                self._on_fork(notice, traced or self._sharers.get(notice.pid))
            case Executed():
                self._on_exec(notice, traced)
            case Waiting() if traced and self._debugger and self._debugger.wants(notice.pid):
                traced.image.gaps.append("it was handed to gdb, and not traced from then on")
                self.end(traced, running=True)
                self._debugger.take_over(notice.pid, self._let_go)
            case Waiting() if traced:
                self._on_waiting(traced)
            case AnchorExiting() if traced:
                self.source.move_anchor(traced.image)
            case Exiting() if traced:
                self._on_exit(notice, traced)
            case Gone():
                self._on_gone(notice, traced)
        if not isinstance(notice, Gone):
            self.keeper.release(notice.hold)

    def _on_fork(self, notice: Forked, parent: Traced | None) -> None:
        self.followed.add(notice.child)
        held = notice.hold.in_force
        if parent is None or not (held or self.keeper.is_traced(notice.child)):
            if parent and not notice.shares_memory:
                self.results.add_gap(
                    notice.child, parent.image.program, "it ended before it could be traced"
                )
            return
        try:
            if notice.shares_memory:
                self._sharers[notice.child] = parent
                if held and parent.image.pid in self.traced:
                    self.source.share(parent.image, notice.child)
            else:
                # With other threads running on, the parent's table has moved past the fork.
                origin: Origin = "fork" if held else "attach"
                self.adopt(notice.child, origin, parent.named, parent, copy=held and notice.alone)
        except UntraceableError as error:
            self.results.add_gap(notice.child, parent.image.program, f"not traced: {error}")
        if (child := self.traced.get(notice.child)) and not notice.hold.in_force:
            child.start_afresh(whole=False)
            child.image.gaps.append(_STARTED_UNSEEN)

    def _on_exec(self, notice: Executed, before: Traced | None) -> None:
        pid, held = notice.pid, notice.hold.in_force
        self._unshare(pid)
        if before:
            self.end(before, replaced=True)
        first = pid == self._launched
        program = procfs.program(pid)
        named = first or (before is not None and before.named and before.image.program == program)
        try:
            if not (held or self.keeper.is_traced(pid)):
                raise UntraceableError("it ended before it could be traced")
            if procfs.runs_privileged_program(pid):
                self._let_go(pid, repeat_exec=held and os.geteuid() != 0)
                raise UntraceableError("it is setuid or has capabilities; check a plain copy of it")
            self.adopt(pid, "exec" if held else "attach", named)
        except UntraceableError as error:
            if first:
                os.kill(pid, signal.SIGKILL)  # it has not run an instruction yet
                raise UntraceableError(f"cannot check {program}: {error}") from None
            self.results.add_gap(pid, program, f"not traced: {error}")
        if first:
            self._launched = None
        if (traced := self.traced.get(pid)) and not notice.hold.in_force:
            traced.image.gaps.append(_STARTED_UNSEEN)

    def _on_waiting(self, traced: Traced) -> None:
        """A preloaded sanitizer shows only once the libraries are in."""
        if traced.modules_checked != len(traced.image.modules):
            traced.modules_checked = len(traced.image.modules)
            if reason := selection.reason_to_let_go(traced.image):
                traced.image.gaps.append(f"not traced: {reason}")
                self.end(traced, running=True)
                self._let_go(traced.image.pid)

    def _on_exit(self, notice: Exiting, traced: Traced) -> None:
        traced.record.exit_status = notice.status
        if self._descriptors:
            self._descriptors.at_exit(traced.image, notice.threads[0].thread, notice.crashed)
        if notice.crashed:
            self._end_without_scan(traced, notice.status, crashed=True)
            return
        if not self.settings.heap:
            self.end(traced)
            return
        image = traced.image
        self._check_allocator_was_seen(traced, notice.threads[0].thread)
        try:
            self.source.before_scan(image)
            with progress.working(self.output, "scanning the heap") as advance:
                scanner = Scanner(
                    image, traced.ledger, notice.threads, self.source.sees_every_block, True
                )
                scan = scanner.judge(scanner.search(advance))
        except ProcessLookupError:
            self._end_without_scan(traced, notice.status, crashed=False)
            return
        scan.reach.probable = not notice.every_thread_seen
        self.on_scan(traced, scan)
        self.end(traced)

    def _on_gone(self, notice: Gone, traced: Traced | None) -> None:
        self._unshare(notice.pid)
        self.followed.discard(notice.pid)
        if notice.pid in self.statuses:
            self.statuses[notice.pid] = notice.status
        if traced:
            traced.record.exit_status = notice.status
            self._end_without_scan(traced, notice.status, notice.crashed)

    def _end_without_scan(self, traced: Traced, status: int, crashed: bool) -> None:
        if crashed:
            traced.ledger.heap.doubt_last_unknown_free()
        # The leaks of a system program are no findings anyway, and `yes | head` ends by a signal.
        if traced.leaks_count:
            how = f"was killed by {_signal_name(status - 128)}" if crashed else "ended unseen"
            traced.image.gaps.append(f"it {how}, so no leak scan was made")
        self._collect_faults(traced)
        self.end(traced)

    def _finish_running(self, pid: int, gap: str | None) -> None:
        for attempts_left in reversed(range(_SCAN_ATTEMPTS)):
            # It may be exiting, or waiting for a vfork child that we hold.
            for notice in self.keeper.notices(0):
                self.serve(notice)
            if (traced := self.traced.get(pid)) is None:
                return
            if not self.settings.heap:
                traced.image.gaps += [gap] if gap and traced.leaks_count else []
                self.end(traced, running=True)
                return
            with progress.working(self.output, "scanning the heap"):
                scan = self.scanner.scan(traced)
            if scan:
                self.on_scan(traced, scan)
            elif attempts_left:
                time.sleep(_WARM_UP)
                continue
            else:
                traced.image.gaps.append(
                    "it did not stop within --max-pause, so no leak scan was made"
                )
            if gap and traced.leaks_count:
                traced.image.gaps.append(gap)
            self._check_allocator_was_seen(traced, pid)
            self.end(traced, running=True)
            return

    def _add_scan(self, traced: Traced, scan: Scan) -> None:
        self.results.add_scan(traced, scan, self.output.contents, self.output.wants_still_reachable)

    def _check_allocator_was_seen(self, traced: Traced, thread: int) -> None:
        """A program may link the C library and yet use a stripped allocator of its own."""
        image = traced.image
        silent = (
            traced.ledger.heap.whole
            and not traced.inherited_until
            and not any(table.allocations for table in traced.ledger.tables)
        )
        large = procfs.kilobytes(thread, "RssAnon") > _HEAP_THAT_NEEDS_AN_ALLOCATOR_KB
        if self.source.name == "probes" and (not image.allocators or (silent and large)):
            image.gaps.append("its allocator was not recognised; name its functions in --allocator")

    def _settle(self, image: Image) -> None:
        """Discard events until no call that began unseen can still return a block.

        The stack walk learns its rules meanwhile, so that the stacks that count are whole.
        """
        self._settling.add(image)
        start = time.monotonic()
        in_flight = procfs.calls_in_flight(image.pid)
        while (elapsed := time.monotonic() - start) < _LONGEST_SETTLING:
            settled = next(in_flight, "settled")
            if (not self.drain() and settled) or (settled and elapsed > _WARM_UP):
                break
            time.sleep(0.002)
        self._settling.remove(image)

    def _collect_faults(self, traced: Traced) -> None:
        image = traced.image
        faults, image.faults = [*traced.ledger.take_faults(), *image.faults], []
        for fault in bad_frees.confirm(image, faults if self.settings.heap else []):
            alike = traced.faults.setdefault(
                (fault.kind, fault.allocated, fault.freed, fault.detected), []
            )
            if len(alike) < 2:
                alike.append(fault)
            else:
                alike[1].count += fault.count
            if len(alike) == 1:
                self.on_fault(self.namer.finding(draft_of_fault(image, fault, self.results.began)))

    def _extend_history(self) -> None:
        if self.results.history.is_due(seconds := self.results.seconds):
            by_site = np.zeros(len(self.results.stacks), np.int64)
            for traced in self.traced.values():
                for table in traced.ledger.tables:
                    live = table.live_bytes_by_site()[: len(by_site)]
                    by_site[: len(live)] += live
            self.results.history.add(seconds, by_site)

    def _watch_rate(self) -> None:
        since, count = self._rate_window
        if (elapsed := time.monotonic() - since) >= 1:
            self._rate_window = time.monotonic(), 0
            if self._hint and count / elapsed > _BUSY_EVENTS_PER_SECOND:
                rate = f"{count / elapsed:,.0f} calls a second"
                self.output.say(f"probing {rate} slows the program badly; {self._hint}")
                self._hint = ""

    def _unshare(self, pid: int) -> None:
        if self._sharers.pop(pid, None):
            self.source.unshare(pid)

    def _let_go(self, pid: int, repeat_exec: bool = False) -> None:
        if pid == self._launched:
            return
        self.keeper.let_go(pid, repeat_exec)
        if pid not in self.statuses:
            self.followed.discard(pid)


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
