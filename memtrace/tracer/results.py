"""What a run has found so far, summed over its processes."""

import copy
import time
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.table import SITE_TOTALS
from memtrace.analysis.timeline import History
from memtrace.capture.stacks import StackTable
from memtrace.report.model import Process, Summary
from memtrace.tracer import coverage
from memtrace.tracer.drafts import Draft, HolderDraft, draft_of_fault
from memtrace.tracer.scanning import leaks
from memtrace.tracer.scanning.scan import Scan
from memtrace.tracer.traced import Traced, add_totals

_SITES_WITH_HOLDERS = 10
_SMALLEST_SITE_WITH_HOLDER = 16 * 1024


class Results:
    def __init__(self, checks_heap: bool = True) -> None:
        self._checks_heap = checks_heap
        self.began = time.monotonic_ns()
        self.stacks = StackTable()
        self.summary = Summary()
        self.drafts: list[Draft] = []
        self.holders: dict[int, HolderDraft] = {}
        self.processes: list[Process] = []
        self.gaps: dict[str, None] = {}  # ordered sets
        self.notes: dict[str, None] = {}
        self.history = History()
        self._totals = np.zeros(0, SITE_TOTALS)

    @property
    def seconds(self) -> float:
        return (time.monotonic_ns() - self.began) / 1e9

    @property
    def totals(self) -> NDArray[np.void]:
        """By site. `peak_bytes` are those of the process that had the highest peak."""
        if missing := len(self.stacks) - len(self._totals):
            self._totals = np.concatenate([self._totals, np.zeros(missing, SITE_TOTALS)])
        return self._totals

    def add_gap(self, pid: int, program: str, reason: str) -> None:
        self.gaps[f"{program or 'process'} (pid {pid}): {reason}"] = None

    def extend_history(self, running: Iterable[Traced]) -> None:
        if self.history.is_due(seconds := self.seconds):
            by_site = np.zeros(len(self.stacks), np.int64)
            for table in (table for traced in running for table in traced.ledger.tables):
                live = table.live_bytes_by_site()[: len(by_site)]
                by_site[: len(live)] += live
            self.history.add(seconds, by_site)

    def copy(self) -> "Results":
        twin = copy.copy(self)
        for name in ("summary", "drafts", "processes", "gaps", "notes", "_totals"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def add_image(self, traced: Traced, replaced: bool = False) -> None:
        """`replaced`: exec has discarded its blocks."""
        image, tables, summary = traced.image, traced.ledger.tables, self.summary
        totals = traced.site_totals()
        if replaced:
            totals["live_bytes"] = totals["live_count"] = 0
        peak = sum(table.peak_bytes for table in tables)
        if peak > summary.peak_bytes:
            summary.peak_bytes = peak
            self.totals["peak_bytes"] = 0
        else:
            totals["peak_bytes"] = 0
        add_totals(self.totals, totals)
        summary.allocations += sum(table.allocations for table in tables)
        summary.frees += sum(table.frees for table in tables)
        summary.live_bytes += int(totals["live_bytes"].sum())
        summary.live_count += int(totals["live_count"].sum())
        summary.lost_events += (lost := traced.ledger.heap.lost_events)
        lost_gap = f"events were lost ({lost:,}), so the blocks from before that were not checked"
        uncovered = coverage.gaps(image, np.flatnonzero(totals["live_count"]).tolist())
        for gap in [
            *image.gaps,
            *(uncovered if self._checks_heap else ()),
            *[lost_gap] * bool(lost),
        ]:
            self.add_gap(image.pid, image.program, gap)
        self.notes |= dict.fromkeys(image.notes)
        self.drafts += [
            draft_of_fault(image, fault, self.began)
            for faults in traced.faults.values()
            for fault in faults
        ]
        traced.record.allocators = self._allocators_used(traced, totals)
        if not replaced or totals["allocations"].any():
            self.processes.append(traced.record)

    def add_scan(self, traced: Traced, scan: Scan, contents: bool, still_reachable: bool) -> None:
        image, blocks = traced.image, scan.reach.blocks
        traced.record.scanned = True
        lost = np.flatnonzero(scan.reach.lost)
        lost = lost[traced.first_to_report(blocks[lost])]
        if not traced.leaks_count:
            self.summary.system_leaks += len(lost)
            self.summary.system_leak_bytes += int(blocks["size"][lost].sum())
            return
        self.drafts += leaks.leak_drafts(image, scan, lost, contents)
        is_kept = (scan.reach.parents >= 0) & (blocks["time"] > traced.inherited_until)
        if still_reachable:
            kept = np.flatnonzero(is_kept)
            self.drafts += leaks.still_reachable_drafts(image, scan, kept, contents)
        held = np.bincount(blocks["site"], blocks["size"] * is_kept)
        large = np.flatnonzero(held >= _SMALLEST_SITE_WITH_HOLDER)
        for site in large[np.argsort(-held[large])][:_SITES_WITH_HOLDERS].tolist():
            if holder := leaks.holder_of(image, scan, site):
                self.holders[site] = holder

    def _allocators_used(self, traced: Traced, totals: NDArray[np.void]) -> list[str]:
        """A process that has loaded jemalloc still has glibc's, unused, under the same names."""
        called = {
            self.stacks[site].allocator for site in np.flatnonzero(totals["allocations"]).tolist()
        }
        ranked = sorted(
            traced.image.allocators, key=lambda allocator: allocator.name in ("glibc", "musl")
        )
        used = []
        for allocator in ranked:
            if names := called & {function.name for function in allocator.functions}:
                used.append(allocator.name)
                called -= names
        return list(dict.fromkeys(used or [allocator.name for allocator in ranked[:1]]))
