"""Turns culprits into findings."""

from collections.abc import Iterator, Sequence

from memtrace.analysis.bisect_sites import Culprit
from memtrace.analysis.faults import NO_SITE
from memtrace.capture.guard.protocol import entry_name
from memtrace.capture.stacks import Location, RawStack, StackTable
from memtrace.report import frames
from memtrace.report.model import Difference, Finding, Report, Stacks
from memtrace.report.wording import byte_range, listed
from memtrace.tracer.assemble import merged_findings
from memtrace.tracer.drafts import Draft
from memtrace.tracer.naming import Namer
from memtrace.tracer.uninit.laboratory import Laboratory


def findings(
    culprits: list[Culprit], laboratory: Laboratory, debug_folders: Sequence[str], report: Report
) -> list[Finding]:
    stacks = StackTable()
    numbers = {each.site: _number(each.site, laboratory, stacks) for each in culprits}
    namer = Namer(stacks, debug_folders)
    namer.prepare(numbers.values())
    places = {
        site: frames.describe(frames.headline(namer[number].stack), report.directory)
        for site, number in numbers.items()
    }
    drafts = [Draft(_finding(each, laboratory, places), numbers[each.site]) for each in culprits]
    for finding in (draft.finding for draft in drafts):
        # The report lists the first run's processes, and a site was seen in a later one.
        same = [process for process in report.processes if process.program == finding.program]
        for process in (same or report.processes)[:1]:
            finding.pid, finding.program = process.pid, process.program
    return merged_findings(drafts, namer)


def _number(site: int, laboratory: Laboratory, stacks: StackTable) -> int:
    if site not in laboratory.origins:
        return NO_SITE
    entry = laboratory.origins[site].entry
    locations = tuple(Location(laboratory.file(module), at) for module, at in entry.frames)
    return stacks.site(RawStack(locations, entry.cut, entry_name(entry.function)))


def _finding(culprit: Culprit, laboratory: Laboratory, places: dict[int, str]) -> Finding:
    channel, first, second, *_ = culprit.divergence
    part = culprit.ranges[0]
    finding = Finding(
        kind="uninitialized",
        pid=0,
        count=1,
        bytes=sum(map(len, culprit.ranges)),
        stacks=Stacks(),
        note="; ".join(_remarks(culprit, places)) or None,
        difference=Difference(channel, first, second, part.start, part.stop),
    )
    if origin := laboratory.origins.get(culprit.site):
        finding.program, entry = origin
        finding.offset = part.start
        finding.block_size = entry.largest if entry.smallest == entry.largest else None
    return finding


def _remarks(culprit: Culprit, places: dict[int, str]) -> Iterator[str]:
    if culprit.accomplices:
        others = listed([places[site] for site in culprit.accomplices])
        yield f"they matter only together with unset bytes from {others}"
    if later := culprit.ranges[1:]:
        yield f"it also depends on {listed([byte_range(part.start, part.stop) for part in later])}"
    if culprit.divergence.place:
        yield f"{culprit.divergence.channel} first differs in {culprit.divergence.place}"
