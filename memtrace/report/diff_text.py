"""The difference between two reports, as text, and whether it fails."""

from collections import Counter
from collections.abc import Iterator

from memtrace.report import explain, overview
from memtrace.report.diff import Change, finding_changes, site_changes
from memtrace.report.model import Finding, Report, Site
from memtrace.report.text import BOLD, DIM, GREEN, RED, YELLOW, Line, Page
from memtrace.report.verdict import fails
from memtrace.report.wording import size

MOST_EXPLAINED = 5
MOST_LISTED = 20
MOST_SITES = 10


class Comparison:
    def __init__(self, old: Report, new: Report, verbose: bool = False) -> None:
        self.old, self.new, self.verbose = old, new, verbose
        self.findings = finding_changes(old, new)
        self.worse = [change for change in self.findings if change.state in ("new", "grown")]
        self.failed = any(fails(change.item.subject, new) for change in self.worse)
        # What a narrower check does not see may still be there.
        self.narrower = not new.complete or bool({*new.unchecked} - {*old.unchecked})
        self.gone = "not seen" if self.narrower else "fixed"

    def lines(self) -> Iterator[Line]:
        tally = Counter(change.state for change in self.findings)
        verdict = (
            f"memtrace: findings: {tally['new']:,} new, {tally['grown']:,} grown, "
            f"{tally['fixed']:,} {self.gone}, {tally['same'] + tally['shrunk']:,} no worse"
        )
        yield Line(verdict, RED if self.failed else YELLOW if self.narrower else GREEN)
        for name, report in (("old", self.old), ("new", self.new)):
            if not report.complete:
                reason = "".join(f": {gap}" for gap in report.gaps[:1])
                yield Line(f"  the {name} check is INCOMPLETE{reason}", YELLOW)
        yield from self._worse()
        better = [change for change in self.findings if change.state in ("fixed", "shrunk")]
        yield from self._capped([self._finding(change) for change in better], MOST_LISTED)
        before, after = self.old.summary, self.new.summary
        yield Line()
        yield Line(
            f"live {size(before.live_bytes)} -> {size(after.live_bytes)}; "
            f"peak {size(before.peak_bytes)} -> {size(after.peak_bytes)}; "
            f"allocations {before.allocations:,} -> {after.allocations:,}",
            BOLD,
        )
        sites = [change for change in site_changes(self.old, self.new) if change.state != "same"]
        yield from self._capped(list(map(self._site, sites)), MOST_SITES)

    def _worse(self) -> Iterator[Line]:
        explained = len(self.worse) if self.verbose else MOST_EXPLAINED
        page = Page(self.new, self.verbose)
        for change in self.worse[:explained]:
            yield from (Line(), self._finding(change), *list(page.finding(change.item.subject))[1:])
        yield from self._capped(list(map(self._finding, self.worse[explained:])), MOST_LISTED)

    def _finding(self, change: Change[Finding]) -> Line:
        item, state = change.item, change.state
        report = self.old if state == "fixed" else self.new
        held = explain.amount(item.kind, item.count, item.bytes)
        if change.before:
            held += f", was {explain.amount(item.kind, change.before.count, change.before.bytes)}"
        heading = Page(report, verbose=False).heading(item.subject)
        label = self.gone if state == "fixed" else state
        return Line(f"{label}: {heading}: {held}", RED if state in ("new", "grown") else GREEN)

    def _site(self, change: Change[Site]) -> Line:
        gone = change.state == "fixed"
        added = change.item.bytes * (-1 if gone else 1) - (
            change.before.bytes if change.before else 0
        )
        name = overview.site_name(change.item.subject, (self.old if gone else self.new).directory)
        label = "gone" if gone else change.state
        return Line(f"  {label + ' site':<11} {'+' * (added >= 0) + size(added):>14}  {name}")

    def _capped(self, lines: list[Line], most: int) -> Iterator[Line]:
        if lines:
            yield Line()
        yield from lines if self.verbose else lines[:most]
        if len(lines) > most and not self.verbose:
            yield Line(f"... and {len(lines) - most:,} more, which --verbose lists", DIM)
