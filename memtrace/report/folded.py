"""Folded stacks, as flamegraph.pl and speedscope read them: `main;parse;grow 4096`."""

from collections import Counter
from functools import cache

from memtrace.report import frames
from memtrace.report.formats import WEIGHTS
from memtrace.report.model import Frame, Report
from memtrace.report.wording import printable


def render(report: Report, weight: str = "live") -> bytes:
    @cache
    def name(frame: Frame) -> str:
        return printable(frames.short_name(frame)).replace(";", ":")

    totals: Counter[str] = Counter()
    for site in report.sites:
        if value := getattr(site, WEIGHTS[weight]):
            totals[";".join(map(name, reversed(site.stack))) or "(no stack)"] += value
    return "".join(f"{stack} {value}\n" for stack, value in sorted(totals.items())).encode()
