"""The tracer of `memtrace sample`, which judges its processes again and again as they run."""

import time

import numpy as np

from memtrace.analysis.events import Events
from memtrace.capture.source import Source
from memtrace.process.keeper.client import Keeper
from memtrace.report.model import Report
from memtrace.report.wording import size
from memtrace.tracer.assemble import MOST_SITES_SAVED, SITES_ON_SCREEN
from memtrace.tracer.output import Output
from memtrace.tracer.sampling.journal import Journal
from memtrace.tracer.sampling.pace import Pace
from memtrace.tracer.sampling.plan import Plan
from memtrace.tracer.sampling.subject import HOUR, Holding, Subject
from memtrace.tracer.sampling.tally import MOST_SITES, Tally
from memtrace.tracer.scanning.scan import Scan
from memtrace.tracer.settings import Settings
from memtrace.tracer.traced import Traced
from memtrace.tracer.tracer import Tracer

_LOOKS_PER_WINDOW = 24
_LONGEST_WAIT_FOR_A_LOOK = 2.0  # seconds, unless looks are costly
_FIRST_SCAN_AFTER = 10.0
_TRIES_FOR_A_BUFFER = 10
_MOST_REMEMBERED = 100  # of ended processes, and of gaps


class Sampler(Tracer):
    def __init__(
        self, source: Source, keeper: Keeper, output: Output, settings: Settings, plan: Plan
    ) -> None:
        super().__init__(source, keeper, output, settings)
        self.results.stacks.most = MOST_SITES
        self.on_scan = self._take_scan
        self._plan = plan
        self._tally = Tally(plan.sample_bytes)
        self._journal = Journal(output, self.namer)
        self._hiding: set[int] = set()
        self._unscanned: list[int] = []  # in this round
        self._warned: set[str] = set()
        self._looks = Pace(0.005, time.thread_time)
        self._scans = Pace(0.01, time.monotonic, min(_FIRST_SCAN_AFTER, plan.window / 4))

    def step(self) -> None:
        super().step()
        if self._scans.due:
            self._scan_next()
        if self._looks.due:
            shortest = min(_LONGEST_WAIT_FOR_A_LOOK, self._plan.window / _LOOKS_PER_WINDOW)
            with self._looks.turn(shortest, longest_wait=self._plan.window / 12):
                holdings = self.look()
            self._journal.update(self._tally, holdings)
            for warning, line in self._warnings().items():
                if warning not in self._warned:
                    self._warned.add(warning)
                    self.output.say(line)

    def apply(self, traced: Traced, events: Events) -> None:
        traced.ledger.apply(events, len(self.results.stacks))
        self._tally.count(events)

    def look(self) -> dict[int, Holding]:
        self.drain()
        for traced in self.traced.values():
            self._look_at(self._subject(traced))
        return self._extend_timeline()

    def end(self, traced: Traced, running: bool = False, replaced: bool = False) -> None:
        pid, subject = traced.image.pid, self._subject(traced)
        if not replaced:
            self._look_at(subject)
        if not running:
            subject.overlook_clean_up()
        if not traced.leaks_count:
            self.results.summary.system_leaks += sum(d.finding.count for d in subject.leaks())
            self.results.summary.system_leak_bytes += sum(d.finding.bytes for d in subject.leaks())
        super().end(traced, running, replaced)
        is_targets = pid in self.statuses and self.statuses[pid] is None
        self._tally.retire(pid, keep=not replaced and (is_targets or (running and traced.named)))
        self._forget_the_oldest()

    def report(self, on_screen: bool = False) -> Report:
        results = self.results.copy()
        for traced in self.traced.values():
            results.add_image(traced)
        results.notes |= dict.fromkeys(self._warnings().values())
        is_read = self.output.paths or self.output.verbose or self._plan.listen
        most = MOST_SITES_SAVED if is_read and not on_screen else SITES_ON_SCREEN
        return self._tally.report(results, self.namer, self.source, most)

    def _subject(self, traced: Traced) -> Subject:
        if traced.image.pid not in self._tally.subjects:
            self._tally.subjects[traced.image.pid] = Subject(traced, self._plan, self._hiding)
        return self._tally.subjects[traced.image.pid]

    def _look_at(self, subject: Subject) -> None:
        for _ in range(_TRIES_FOR_A_BUFFER):
            if not subject.misses_a_buffer():
                break
            time.sleep(0.002)
            self.drain()
        subject.look()

    def _take_scan(self, traced: Traced, scan: Scan) -> None:
        self._subject(traced).add_scan(scan, self.output.contents)

    def _scan_next(self) -> None:
        """One process at a time, so that no two workers are paused together or in a row."""
        subjects = self._tally.subjects
        self._unscanned = self._unscanned or [pid for pid in subjects if subjects[pid].holdings]
        subject = subjects.get(self._unscanned.pop()) if self._unscanned else None
        between_rounds = min(self._plan.window / 2, self.results.seconds)
        with self._scans.turn(0 if self._unscanned else between_rounds):
            if subject and (scan := self.scanner.scan(subject.traced)):
                self._take_scan(subject.traced, scan)

    def _extend_timeline(self) -> dict[int, Holding]:
        holdings = self._tally.holdings()
        if self.results.history.is_due(seconds := self.results.seconds):
            by_site = np.zeros(len(self.results.stacks), np.int64)
            by_site[list(holdings)] = [held.bytes for held in holdings.values()]
            self.results.history.add(seconds, by_site)
        return holdings

    def _warnings(self) -> dict[str, str]:
        """What the verdicts leave unsaid: one line of each kind, for any one process."""
        lines = {}
        for subject in self._tally.present():
            process, judgement = f"process {subject.traced.image.pid}", subject.judgement
            if judgement and judgement.grows_elsewhere:
                lines["elsewhere"] = (
                    f"{process} grows by {size(judgement.process_rate * HOUR)}/h, of which "
                    f"allocation sites explain only {size(judgement.explained_rate * HOUR)}/h; "
                    "look at its own mappings (`memtrace attach --mmap`), threads and fragmentation"
                )
            if subject.is_undecided:
                lines["undecided"] = (
                    f"the size of {process} does not yet confirm some rising sites, which may only "
                    "be replacing blocks from before the attach; they stay too-early meanwhile"
                )
        if 2 * len(self.results.stacks) >= MOST_SITES:
            lines["crowded"] = "there are so many distinct stacks that new ones are cut short"
        return lines

    def _forget_the_oldest(self) -> None:
        processes, gaps = self.results.processes, self.results.gaps
        if len(processes) > _MOST_REMEMBERED:
            del processes[1]  # the first one names the run
            self.results.notes[f"only the last {_MOST_REMEMBERED} ended processes are listed"] = (
                None
            )
        for gap in list(gaps)[:-_MOST_REMEMBERED]:
            del gaps[gap]
