"""The estimates of all sampled processes together, and the report that they make."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from memtrace.analysis.estimates import blocks_represented, error_bytes
from memtrace.analysis.events import EventKind, Events
from memtrace.capture.source import Source
from memtrace.report.model import Report, Verdict
from memtrace.tracer.assemble import assemble, choose_sites
from memtrace.tracer.drafts import Draft
from memtrace.tracer.naming import Namer
from memtrace.tracer.results import Results
from memtrace.tracer.sampling.subject import HOUR, Holding, Subject

MOST_SITES = 60_000
NOTHING = Holding("churn", 0, 0.0, 0.0, 0.0, 0.0)
_WORST_FIRST: list[Verdict] = ["lost", "growing", "too-early", "plateau", "churn"]
RISING = _WORST_FIRST[:3]


class Tally:
    def __init__(self, sample_bytes: int) -> None:
        self.subjects: dict[int, Subject] = {}  # by pid
        self._sample_bytes = sample_bytes
        self._kept: list[Subject] = []  # ended, and yet part of the report
        self._departed: dict[tuple[str, int], Draft] = {}  # the findings of all other ended ones
        self._allocations, self._allocated_bytes = np.zeros((2, MOST_SITES))
        self._departed_blocks = 0.0  # that were still live in those
        self._peak: dict[int, float] = {}

    def count(self, events: Events) -> None:
        made = events[events["kind"] == EventKind.ALLOCATE]
        blocks = blocks_represented(made["size"], self._sample_bytes)
        np.add.at(self._allocations, made["stack"], blocks)
        np.add.at(self._allocated_bytes, made["stack"], blocks * made["size"])

    def retire(self, pid: int, keep: bool) -> None:
        """Of a worker that has gone, only the findings stay: there may be millions of them."""
        subject = self.subjects.pop(pid)
        if keep:
            self._kept.append(subject)
            return
        self._departed_blocks += sum(held.blocks for held in subject.holdings.values())
        for draft in subject.drafts():
            key = draft.finding.kind, draft.allocated
            if (earlier := self._departed.get(key)) and draft.finding.kind == "leak":
                draft.finding.count += earlier.finding.count
                draft.finding.bytes += earlier.finding.bytes
                draft.finding.probable &= earlier.finding.probable
            draft.finding.growth_per_hour = None
            self._departed[key] = draft

    def drafts(self) -> list[Draft]:
        drafts = [draft for each in self.present() for draft in each.drafts()]
        drafts += self._departed.values()
        lost = {draft.allocated for draft in drafts if draft.finding.kind == "leak"}
        return [d for d in drafts if d.finding.kind == "leak" or d.allocated not in lost]

    def holdings(self) -> dict[int, Holding]:
        """By site, over all processes. It gets the worst of their verdicts."""
        merged: dict[int, Holding] = {}
        for subject in self.present():
            for site, held in subject.holdings.items():
                merged[site] = _sum(merged[site], held) if site in merged else held
        for draft in self.drafts():
            verdict: Verdict = "lost" if draft.finding.kind == "leak" else "growing"
            merged[draft.allocated] = merged.get(draft.allocated, NOTHING)._replace(verdict=verdict)
        if sum(held.bytes for held in merged.values()) > sum(self._peak.values()):
            self._peak = {site: held.bytes for site, held in merged.items()}
        return merged

    def report(self, results: Results, namer: Namer, source: Source, most_sites: int) -> Report:
        """`results` is a copy. Its counts are of samples, and are replaced with estimates."""
        holdings = self.holdings()
        results.drafts = self.drafts()
        self._estimate_totals(results, holdings)
        report = assemble(results, namer, source, most_sites)
        report.mode = "sample"
        report.processes = [replace(process) for process in report.processes]
        for site, number in zip(report.sites, choose_sites(results, most_sites), strict=False):
            held = holdings.get(number, NOTHING)
            site.verdict = held.verdict
            site.error_bytes = error_bytes(held.bytes, held.variance, self._sample_bytes)
            site.growth_per_hour = round(held.rate * HOUR) if held.verdict in RISING else 0
        return report

    def _estimate_totals(self, results: Results, holdings: dict[int, Holding]) -> None:
        totals, summary = results.totals, results.summary
        totals[:] = 0
        totals["allocations"] = self._allocations[: len(totals)].round()
        totals["allocated_bytes"] = self._allocated_bytes[: len(totals)].round()
        totals["live_bytes"][list(holdings)] = [round(held.bytes) for held in holdings.values()]
        totals["live_count"][list(holdings)] = [round(held.blocks) for held in holdings.values()]
        totals["peak_bytes"][list(self._peak)] = [round(size) for size in self._peak.values()]
        for name in ("allocations", "live_bytes", "live_count", "peak_bytes"):
            setattr(summary, name, int(totals[name].sum()))
        unfreed = summary.live_count + round(self._departed_blocks)
        summary.frees = max(0, summary.allocations - unfreed)
        summary.sample_bytes = self._sample_bytes
        judgements = [each.judgement for each in self.present() if each.judgement]
        summary.process_growth_per_hour = round(HOUR * sum(j.process_rate for j in judgements))
        summary.explained_growth_per_hour = round(HOUR * sum(j.explained_rate for j in judgements))

    def present(self) -> Iterable[Subject]:
        return [*self.subjects.values(), *self._kept]


def _sum(first: Holding, second: Holding) -> Holding:
    return Holding(
        min(first.verdict, second.verdict, key=_WORST_FIRST.index),
        first.samples + second.samples,
        first.blocks + second.blocks,
        first.bytes + second.bytes,
        first.variance + second.variance,
        first.rate + second.rate,
    )
