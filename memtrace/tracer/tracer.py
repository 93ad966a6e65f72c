"""Keeps the traced images, and feeds each the events of a source."""

from collections.abc import Callable
from contextlib import suppress

from memtrace.analysis.events import Events
from memtrace.capture.image import Image, Origin
from memtrace.capture.source import Source, UntraceableError
from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.messages import Notice
from memtrace.process.modules import ElfFiles
from memtrace.report.model import Finding, Report
from memtrace.tracer import coverage, endings, pace, selection
from memtrace.tracer.assemble import MOST_SITES_SAVED, SITES_ON_SCREEN, assemble
from memtrace.tracer.debugger import Debugger
from memtrace.tracer.descriptors.checker import DescriptorChecker
from memtrace.tracer.drafts import draft_of_fault
from memtrace.tracer.follower import ENDED_UNSEEN, Follower
from memtrace.tracer.naming import Namer
from memtrace.tracer.output import Output
from memtrace.tracer.results import Results
from memtrace.tracer.scanning.pauses import RunningScanner
from memtrace.tracer.scanning.scan import Scan
from memtrace.tracer.settings import Settings
from memtrace.tracer.traced import Traced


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
        self.debugger = debugger = Debugger(keeper, output) if settings.gdb else None
        self.on_fault: Callable[[Finding], None] = debugger.note if debugger else output.announce
        self.descriptors = DescriptorChecker(self) if settings.fds else None
        self.lent_memory: int | None = None  # for the next `adopt`; see Memory
        self._follower = Follower(self)
        self._pace = pace.Pace(source, output.say)
        self._files = ElfFiles()
        self._pools = coverage.PoolSearch(settings.allocators)
        self._settling: Image | None = None

    def expect_launched(self, pid: int) -> None:
        self._follower.launched = pid
        self.statuses[pid] = None
        self.followed.add(pid)

    def attach(self, pid: int) -> None:
        """The keeper has seized it. Raises UntraceableError."""
        self.statuses[pid] = None
        self.followed.add(pid)
        self.adopt(pid, "attach", named=True)

    def step(self) -> None:
        """Wait briefly, then serve whatever has happened."""
        wake_on = self.source.wake_on + (self.descriptors.wake_on if self.descriptors else ())
        self.serve_notices(self._pace.wait, wake_on)
        self._pace.note_drain(self.drain())
        if self.descriptors:
            self.descriptors.tick()

    def serve_notices(self, seconds: float = 0, wake_on: tuple[int, ...] = ()) -> None:
        for notice in self.keeper.notices(seconds, wake_on):
            self.serve(notice)

    def serve(self, notice: Notice) -> None:
        self.drain()
        self._follower.answer(notice)

    def drain(self) -> int:
        count = 0
        for image, events in self.source.drain():
            count += len(events)
            if self.descriptors:
                self.descriptors.overhear(image, events)
            traced = self.traced.get(image.pid)
            if traced and traced.image is image and image is not self._settling:
                self.apply(traced, events)
        for traced in self.traced.values():
            if traced.image.faults:
                self._announce_faults(traced)
        if self.descriptors:
            self.descriptors.drain()
        return count

    def apply(self, traced: Traced, events: Events) -> None:
        if self.settings.heap:
            traced.ledger.apply(events, len(self.results.stacks))
            self._announce_faults(traced)
            self.results.extend_history(self.traced.values())

    def adopt(
        self,
        pid: int,
        origin: Origin,
        named: bool,
        parent: Traced | None = None,
        copy: bool = False,
    ) -> None:
        """Begin to trace a process, maybe on a `copy` of its parent's table.

        Raises UntraceableError."""
        image = self._open_image(pid, origin, parent)
        try:
            if reason := selection.reason_to_let_go(image):
                self._follower.let_go(pid)
                raise UntraceableError(reason)
            if not selection.is_picked([image.program, image.arguments[0]], self.settings):
                image.memory.close()
                return
            # Where a hold can run out, the loader may go on before the allocator is probed.
            whole = origin == "exec" and self.keeper.holds_for_ever
            whole |= self.source.takes_earlier_blocks
            traced = Traced(image, self.source, whole, parent if copy else None)
            self.source.begin(image)
        except UntraceableError:
            image.memory.close()
            raise
        traced.named = named
        traced.leaks_count = named or selection.leaks_count(image, self.settings)
        self.traced[pid] = traced
        self._pace.note_process()
        if self.descriptors:
            self.descriptors.begin(traced)
        if origin == "attach":
            self.settle(traced)

    def settle(self, traced: Traced) -> None:
        """Discard events until the calls that began before the probes have returned."""
        if self.source.sees_every_block and not self.source.takes_earlier_blocks:
            self._settling = traced.image
            pace.settle(traced.image.pid, self.drain)
            self._settling = None

    def end(self, traced: Traced, running: bool = False, replaced: bool = False) -> None:
        image = traced.image
        if self.descriptors:
            self.descriptors.end(image, running, replaced)
        del self.traced[image.pid]
        self.source.end(image, running)
        self._announce_faults(traced)
        self._pools.look_in(module.elf for module in image.modules)
        if image.perf_map:  # a JVM writes it last thing
            image.perf_map.find_file()
        self.results.add_image(traced, replaced)
        image.memory.close()
        image.parent = None

    def finish(self, gap: str | None = None) -> None:
        """Scan the processes that still run, and let go of all. Each gets `gap`, if given."""

        def let_go(pid: int) -> None:
            if traced := self.traced.get(pid):
                if gap:
                    traced.add_leak_gap(gap)
                self.end(traced, running=True)

        for pid in list(self.traced):
            endings.scan_running(self, pid)
            let_go(pid)
        for born_since in list(self.traced):
            let_go(born_since)
        self.source.close()
        if self.descriptors:
            self.descriptors.close()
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
        most_sites = MOST_SITES_SAVED if saved else SITES_ON_SCREEN
        return assemble(results, self.namer, self.source, most_sites)

    def _open_image(self, pid: int, origin: Origin, parent: Traced | None) -> Image:
        try:
            parent_image = parent.image if parent else None
            stacks = self.results.stacks
            return Image(pid, origin, self._files, stacks, parent_image, self.lent_memory)
        except PermissionError:
            raise UntraceableError("reading its memory takes CAP_SYS_PTRACE") from None
        except (FileNotFoundError, ProcessLookupError):
            raise UntraceableError(ENDED_UNSEEN) from None
        except OSError as error:
            raise UntraceableError(f"its memory cannot be opened ({error.strerror})") from None

    def _add_scan(self, traced: Traced, scan: Scan) -> None:
        self.results.add_scan(traced, scan, self.output.contents, self.output.wants_still_reachable)

    def _announce_faults(self, traced: Traced) -> None:
        if not self.settings.heap:
            traced.image.faults.clear()
        for fault in traced.collect_faults():
            draft = draft_of_fault(traced.image, fault, self.results.began)
            self.on_fault(self.namer.finding(draft))
