"""What stays the same about a stack when the program is edited and built again."""

import hashlib
from collections import Counter
from functools import cache
from typing import NamedTuple

from memtrace.report import frames
from memtrace.report.model import Finding, Frame, Report, Stack

Names = tuple[str, ...]


class Identity(NamedTuple):
    path: Names  # the functions, from the allocator's caller outward
    source: Names  # the text of the nearest lines, without spaces
    lines: tuple[int, ...]  # these move, but keep their order


class Identifier:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._name = cache(_name)
        self._own_name = cache(lambda frame: _name(frame) if frames.is_own(frame) else "")

    def of_stack(self, stack: Stack) -> Identity:
        # Libraries change, and their frames gain names when a debug package is installed.
        path = tuple(filter(None, map(self._own_name, stack))) or tuple(map(self._name, stack))
        telling = frames.telling_lines(stack)
        source = ("".join((self._report.source_line(f) or "").split()) for f in telling)
        return Identity(path, tuple(source), tuple(frame.line or 0 for frame in telling))

    def of_finding(self, finding: Finding) -> Identity:
        return self.of_stack(frames.main_stack(finding))


def _name(frame: Frame) -> str:
    if not frame.function:
        return frames.base_name(frame.module or "").partition(".so")[0] or "?"
    return frames.bare_name(frame.function)


def fingerprints(report: Report) -> list[str]:
    """One for each finding. Those that look alike are numbered in the order of their lines."""
    identities = list(map(Identifier(report).of_finding, report.findings))
    seen: Counter[str] = Counter()
    prints = [""] * len(identities)
    for index in sorted(range(len(identities)), key=lambda index: identities[index].lines):
        path, source, _ = identities[index]
        words = "\0".join((report.findings[index].kind, *path, *source[:1]))
        digest = hashlib.sha256(words.encode()).hexdigest()[:16]
        seen[digest] += 1
        prints[index] = f"{digest}:{seen[digest]}"
    return prints
