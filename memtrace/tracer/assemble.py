"""Makes the Report from a run's results."""

from collections import Counter
from itertools import chain

import numpy as np
from msgspec.structs import replace

from memtrace.analysis.faults import NO_SITE
from memtrace.analysis.timeline import History
from memtrace.capture.source import Source
from memtrace.report.model import CUT, Finding, Report, Site, Timeline
from memtrace.tracer.drafts import Draft
from memtrace.tracer.naming import Namer
from memtrace.tracer.results import Results

MOST_SITES_SAVED = 100_000
SITES_ON_SCREEN = 12
_SITES_IN_TIMELINE = 8
_TOTALS = ("live_bytes", "live_count", "allocations", "allocated_bytes", "peak_bytes")


def assemble(results: Results, namer: Namer, source: Source, most_sites: int) -> Report:
    chosen = choose_sites(results, most_sites)
    in_findings = ((draft.allocated, draft.freed, draft.detected) for draft in results.drafts)
    namer.prepare(chain(chosen, *in_findings))
    return Report(
        source=source.name,
        complete=not results.gaps,
        gaps=list(results.gaps),
        notes=list(results.notes),
        unchecked=list(source.unchecked),
        summary=replace(results.summary, seconds=round(results.seconds, 3)),
        findings=merged_findings(results.drafts, namer),
        sites=_sites(results, namer, chosen),
        processes=results.processes,
        timeline=_timeline(results.history, chosen),
    )


def choose_sites(results: Results, most: int) -> list[int]:
    """Those that hold most, now or at the peak. Report.sites lists them in this order."""
    totals = results.totals
    used = np.flatnonzero(totals["allocations"] | totals["live_count"] | totals["peak_bytes"])
    size = np.maximum(totals["live_bytes"], totals["peak_bytes"])[used]
    by_live = used[np.argsort(-totals["live_bytes"][used], kind="stable")]
    by_size = used[np.lexsort((-totals["allocations"][used], -size))]
    wanted = {*by_live[: most // 2].tolist(), *by_size[:most].tolist()}
    return [site for site in by_live.tolist() if site in wanted]


def merged_findings(drafts: list[Draft], namer: Namer) -> list[Finding]:
    """Findings of one kind with the same stacks are one entry."""
    merged: dict[object, Finding] = {}
    for finding in map(namer.finding, drafts):
        first = merged.setdefault((finding.kind, finding.stacks), finding)
        if first is not finding:
            first.count += finding.count
            first.bytes += finding.bytes
            first.probable &= finding.probable
            first.descriptors = first.descriptors + finding.descriptors
            _merge_dependents(first, finding)
    return list(merged.values())


def _merge_dependents(first: Finding, other: Finding) -> None:
    known = {dependent.stack: dependent for dependent in first.dependents}
    for dependent in other.dependents:
        if same := known.get(dependent.stack):
            same.count += dependent.count
            same.bytes += dependent.bytes
        else:
            first.dependents.append(dependent)


def _sites(results: Results, namer: Namer, chosen: list[int]) -> list[Site]:
    leaked: Counter[int] = Counter()
    for draft in results.drafts:
        if draft.finding.kind in ("leak", "indirect-leak"):
            leaked[draft.allocated] += draft.finding.bytes
    rows = results.totals[chosen][list(_TOTALS)].tolist()
    sites = [
        Site(
            **dict(zip(_TOTALS, row, strict=True)),
            stack=namer[site].stack if site != NO_SITE else (CUT,),
            allocated_by=namer[site].allocator,
            leaked_bytes=leaked[site],
            holder=namer.holder(results.holders.get(site)),
        )
        for site, row in zip(chosen, rows, strict=True)
    ]
    rest = np.delete(results.totals, chosen)
    if len(chosen) >= MOST_SITES_SAVED and rest["allocations"].any():
        sums = {name: int(rest[name].sum()) for name in _TOTALS}
        sites.append(Site(**sums, stack=(CUT,)))  # type: ignore[arg-type]
    return sites


def _timeline(history: History, chosen: list[int]) -> Timeline:
    highest: Counter[int] = Counter()
    for point in history.points:
        highest |= Counter(point.sites)
    places = {site: place for place, site in enumerate(chosen)}
    largest = [site for site, _ in highest.most_common() if site in places][:_SITES_IN_TIMELINE]
    return Timeline(
        [round(point.seconds, 3) for point in history.points],
        [point.live_bytes for point in history.points],
        {places[site]: [point.sites.get(site, 0) for point in history.points] for site in largest},
    )
