"""One sampled process: its estimates, its verdicts and its lost blocks."""

import time
from typing import NamedTuple

import numpy as np

from memtrace.analysis.estimates import estimate
from memtrace.analysis.growth import FEW_BLOCKS, Growth, Judgement
from memtrace.analysis.history import Footprint
from memtrace.analysis.reachability import Blocks, are_among
from memtrace.process import procfs
from memtrace.report.model import Verdict
from memtrace.tracer.drafts import Draft, blank_finding
from memtrace.tracer.sampling.plan import Plan
from memtrace.tracer.scanning.leaks import leak_drafts
from memtrace.tracer.scanning.scan import Scan
from memtrace.tracer.traced import Traced

HOUR = 3600
_SAMPLED_FOR_SURE = 4  # times the sampling interval
_CLEAN_UP_IN_WINDOWS = 1 / 6


class Holding(NamedTuple):
    """What one site holds."""

    verdict: Verdict
    samples: int
    blocks: float
    bytes: float
    variance: float
    rate: float  # bytes a second


class Subject:
    def __init__(self, traced: Traced, plan: Plan, hiding: set[int]) -> None:
        """`hiding` collects, for the whole run, the sites whose pointers no scan can see."""
        self.traced = traced
        self.holdings: dict[int, Holding] = {}
        self.judgement: Judgement | None = None
        self.is_undecided = False  # for long, about a site that may only be turning over
        self._plan, self._hiding = plan, hiding
        self._leaks: list[Draft] = []
        self._at_height: Judgement | None = None  # the recent one with most growing sites
        self._grew_at = self._decided_at = time.monotonic()
        self._start_afresh(late=traced.image.origin != "exec")

    def misses_a_buffer(self) -> bool:
        """Whether a large block that has been rising is gone, perhaps only into realloc."""
        live = self.traced.ledger.heap.live_bytes_by_site()
        return any(
            held.samples <= FEW_BLOCKS
            and held.bytes > _SAMPLED_FOR_SURE * self._plan.sample_bytes
            and held.rate > 0
            and site < len(live)
            and live[site] < 0.8 * held.bytes
            for site, held in self.holdings.items()
        )

    def look(self) -> None:
        thread = procfs.live_thread(self.traced.image.pid)
        names = (["RssAnon", "VmSwap"], ["VmData"], ["RssShmem"])
        footprint = Footprint(*(1024 * procfs.kilobytes(thread or 0, *each) for each in names))
        if not footprint.mapped:
            return  # it has just ended
        now, blocks = time.monotonic(), self._own_blocks()
        live = estimate(blocks["site"], blocks["size"], self._plan.sample_bytes)
        totals = self.traced.ledger.heap.site_totals(len(self.traced.image.stacks))
        never_freed = totals["allocations"][live.sites] == live.samples
        judgement = self._growth.judge(now, live, blocks["time"] / 1e9, never_freed, footprint)
        self._adopt(judgement)
        if not judgement.undecided:
            self._decided_at = now
        self.is_undecided = now - self._decided_at > self._plan.window / 2
        growing = judgement.verdicts.count("growing")
        is_stale = now - self._grew_at > _CLEAN_UP_IN_WINDOWS * self._plan.window
        if is_stale or not self._at_height or growing >= self._at_height.verdicts.count("growing"):
            self._at_height, self._grew_at = judgement, now

    def overlook_clean_up(self) -> None:
        """A container that grew until the program freed it on its way out was still growing."""
        if self._at_height:
            self._adopt(self._at_height)

    def add_scan(self, scan: Scan, contents: bool) -> None:
        self._own_blocks()
        reach = scan.reach
        lost = np.flatnonzero(reach.lost & (reach.blocks["time"] > self.traced.inherited_until))
        # Few of a lost structure's blocks are sampled, so its root is not known.
        reach.leaders[lost] = lost
        self._lost = reach.blocks[lost]
        certain = {draft.allocated for draft in self._leaks if not draft.finding.probable}
        self._leaks = leak_drafts(self.traced.image, scan, lost, contents)
        estimates = estimate(self._lost["site"], self._lost["size"], self._plan.sample_bytes)
        for draft in self._leaks:
            place = np.searchsorted(estimates.sites, draft.allocated)
            # The leak itself may have made the heap too large for a scan in one pause.
            draft.finding.probable &= draft.allocated not in certain
            draft.finding.count = round(estimates.count[place])
            draft.finding.bytes = round(estimates.bytes[place])
        self.traced.record.scanned = True

    def leaks(self) -> list[Draft]:
        return [draft for draft in self._leaks if draft.allocated not in self._hiding]

    def drafts(self) -> list[Draft]:
        """One finding for each site that has any."""
        drafts = {draft.allocated: draft for draft in self.leaks() if self.traced.leaks_count}
        for site, held in self.holdings.items():
            if held.verdict == "growing" and site not in drafts:
                amounts = round(held.blocks), round(held.bytes)
                drafts[site] = Draft(blank_finding(self.traced.image, "growth", *amounts), site)
            if site in drafts and held.rate > 0:
                drafts[site].finding.growth_per_hour = round(held.rate * HOUR)
        return list(drafts.values())

    def _adopt(self, judgement: Judgement) -> None:
        live = judgement.live
        columns = (live.samples, live.count, live.bytes, live.variance, judgement.rates)
        rows = map(Holding, judgement.verdicts, *(column.tolist() for column in columns))
        self.judgement = judgement
        self.holdings = dict(zip(live.sites.tolist(), rows, strict=True))

    def _own_blocks(self) -> Blocks:
        """Those that came through fork are the parent's to count."""
        table = self.traced.ledger.heap
        if (table, table.lost_events) != self._table_seen:
            self._start_afresh(late=True)
        blocks = table.live_blocks()
        # A block that is freed was not lost: its pointer was encoded, or kept by the kernel.
        self._hiding.update(self._lost["site"][~are_among(self._lost, blocks)].tolist())
        own: Blocks = blocks[blocks["time"] > self.traced.inherited_until]
        return own

    def _start_afresh(self, late: bool) -> None:
        """After a loss the table holds no earlier blocks, just as after a late attach."""
        table = self.traced.ledger.heap
        self._table_seen = table, table.lost_events
        self._growth = Growth(self._plan.window, self._plan.sample_bytes, late)
        self._lost = table.live_blocks()[:0]
