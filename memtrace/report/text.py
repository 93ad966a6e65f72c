"""The report for a terminal: one screen, unless it is verbose."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

from memtrace.report import explain, frames, overview
from memtrace.report.grouping import condensed, dependents_by_line
from memtrace.report.model import Finding, Frame, Report, Site, Stack
from memtrace.report.verdict import fails, ranked, verdict
from memtrace.report.wording import clipped, counted, printable, size

SCREEN_LINES = 48
WIDTH = 100
MOST_HEADINGS = 8  # of findings that there is no room to explain
MOST_REMARKS = 4
MOST_DEPENDENTS = 3
RED, GREEN, YELLOW, CYAN, BOLD, DIM = "1;31", "1;32", "1;33", "36", "1", "2"


class Line(NamedTuple):
    text: str = ""
    style: str = ""


def render(report: Report) -> bytes:
    return layout(report).encode()


def layout(report: Report, verbose: bool = False, colour: bool = False) -> str:
    page = Page(report, verbose)
    findings = report.findings if verbose else ranked(condensed(report.findings))
    head, foot = list(page.head(findings)), list(page.foot())
    body = page.findings(findings, SCREEN_LINES - len(head) - len(foot))
    return join([*head, *body, *foot], colour)


def join(lines: Iterable[Line], colour: bool = False) -> str:
    return "".join(
        f"\x1b[{style}m{printable(text)}\x1b[0m\n" if colour and style else f"{printable(text)}\n"
        for text, style in lines
    )


class Page:
    def __init__(self, report: Report, verbose: bool) -> None:
        self.report = report
        self.verbose = verbose
        self.directory = report.directory

    def head(self, findings: list[Finding]) -> Iterator[Line]:
        report = self.report
        if any(fails(finding, report) for finding in report.findings):
            style = RED
        else:
            style = GREEN if report.complete and not report.findings else YELLOW
        yield Line(f"memtrace: {verdict(report, findings)}", style)
        yield from self._remarks("incomplete", report.gaps, YELLOW)

    def findings(self, waiting: list[Finding], room: int) -> Iterator[Line]:
        for position, finding in enumerate(waiting):
            lines = [Line(), *self.finding(finding)]
            reserved = min(len(waiting) - position - 1, MOST_HEADINGS + 2)
            if position and len(lines) + reserved > room and not self.verbose:
                yield from self._headings(waiting[position:])
                return
            room -= len(lines)
            yield from lines

    def finding(self, finding: Finding) -> Iterator[Line]:
        yield Line(self.heading(finding), RED if fails(finding, self.report) else YELLOW)
        yield Line(f"  {explain.sentence(finding)}")
        for label, stack in explain.labelled_stacks(finding):
            yield from self._stack(label, stack)
        yield from self._dependents(finding)
        for fact in explain.facts(finding, self.directory, self.verbose):
            yield Line(f"  {fact}")
        yield Line(f"  Fix: {explain.remedy(finding)}", CYAN)

    def foot(self) -> Iterator[Line]:
        report = self.report
        if report.findings:
            yield Line()
        yield from (Line(advice, YELLOW) for advice in explain.debug_advice(report))
        yield from map(Line, overview.totals(report))
        yield from self._remarks("note", report.notes, "")
        most = 20 if self.verbose else 3 if report.findings and report.mode != "sample" else 5
        title, sites = overview.largest_sites(report, most)
        if sites:
            yield Line(f"{title}:", BOLD)
        for row in sites:
            yield from self._site(*row)

    def heading(self, finding: Finding) -> str:
        if len(self.report.processes) > 1 or self.verbose:
            return explain.brief(finding, self.directory)
        return explain.heading(finding, self.directory)

    def _headings(self, findings: list[Finding]) -> Iterator[Line]:
        yield Line()
        for finding in findings[:MOST_HEADINGS]:
            held = explain.amount(finding.kind, finding.count, finding.bytes)
            if hanging := sum(each.bytes for each in finding.dependents):
                held += f", holding {size(hanging)} more"
            yield Line(f"{self.heading(finding)}: {held}", BOLD)
        hidden = len(findings) - MOST_HEADINGS
        more = f"... and {hidden:,} more. " if hidden > 0 else ""
        yield Line(f"{more}--verbose explains every finding.", DIM)

    def _stack(self, label: str, stack: Stack) -> Iterator[Line]:
        frame = frames.headline(stack)
        through = "" if self.verbose else frames.through(stack, frame)
        yield Line(f"  {label} at {frames.describe(frame, self.directory)}{through}")
        yield from self._source(frame)
        if self.verbose:
            yield from (
                Line(f"        {text}", DIM) for text in frames.trace(stack, self.directory)
            )
        elif frame and (callers := self._callers(stack, frame)):
            yield Line(f"        called from {callers}", DIM)

    def _source(self, frame: Frame | None) -> Iterator[Line]:
        if frame and (text := self.report.source_line(frame)):
            yield Line(f"  {frame.line:>7} | {clipped(text.expandtabs(1).strip(), WIDTH)}", BOLD)

    def _callers(self, stack: Stack, start: Frame) -> str:
        """The way to `start` in one line, with library frames folded and recursion counted."""
        notable = frames.is_own if frames.is_own(start) else lambda f: not frames.is_runtime(f)
        callers = list(stack[stack.index(start) + 1 :])
        while callers and not (callers[-1].cut or notable(callers[-1])):
            callers.pop()
        steps: list[str] = []
        for frame, run in groupby(callers, lambda f: f if f.cut or notable(f) else None):
            length = len(list(run))
            if frame is None:
                step = counted(length, "library frame")
            else:
                step = frames.short_name(frame)
                step += f" ({frames.place(frame, self.directory)})" if frame.file else ""
                step += f" x{length}" if length > 1 else ""
            if steps and len(" < ".join([*steps, step])) > WIDTH - 26:
                return " < ".join([*steps, "..."])
            steps.append(step)
        return " < ".join(steps)

    def _dependents(self, finding: Finding) -> Iterator[Line]:
        dependents = dependents_by_line(finding)
        shown = dependents if self.verbose else dependents[:MOST_DEPENDENTS]
        root = frames.describe(frames.headline(finding.stacks.allocated), self.directory)
        for each in shown:
            frame = frames.headline(each.stack)
            name = frames.describe(frame, self.directory)
            held = explain.amount("leak", each.count, each.bytes)
            yield Line(f"  indirectly lost with it: {held} from {name}")
            if name != root:
                yield from self._source(frame)
        if hidden := len(dependents) - len(shown):
            yield Line(f"  indirectly lost with it: blocks from {counted(hidden, 'other line')}")

    def _site(self, held: int, site: Site, name: str) -> Iterator[Line]:
        error = "" if site.error_bytes is None else f" ± {size(site.error_bytes):<12}"
        trend = f" {overview.trend(site):<24}" if site.verdict else ""
        yield Line(f"  {size(held):>12}{error}{trend}  {name}")
        if site.holder and (self.verbose or not all(map(frames.is_runtime, site.stack))):
            yield Line(f"{'':16}{explain.holder_chain(site.holder, self.directory)}", DIM)

    def _remarks(self, label: str, remarks: list[str], style: str) -> Iterator[Line]:
        most = len(remarks) if self.verbose else MOST_REMARKS
        yield from (Line(f"  {label}: {remark}", style) for remark in islice(remarks, most))
        if len(remarks) > most:
            yield Line(f"  {label}: {len(remarks) - most:,} more, which --verbose lists", style)
