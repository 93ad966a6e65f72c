"""Findings as a person counts them: one for each mistake."""

from collections import defaultdict
from collections.abc import Hashable

from msgspec.structs import replace

from memtrace.report import frames
from memtrace.report.model import Dependent, Finding, Stack


def condensed(findings: list[Finding]) -> list[Finding]:
    """Without the indirect leaks that show under their root, and with recursion folded."""
    hanging = {each.stack for finding in findings for each in finding.dependents}
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.kind != "indirect-leak" or finding.stacks.allocated not in hanging:
            paths = tuple(map(_without_recursion, frames.stacks_of(finding)))
            groups[finding.kind, finding.probable, finding.program, paths].append(finding)
    return [_sum(group) if len(group) > 1 else group[0] for group in groups.values()]


def _without_recursion(stack: Stack) -> Hashable:
    """Where each of the user's functions was last entered; an unrolled loop is one line too."""
    innermost: dict[Hashable, Hashable] = {}
    for frame in list(filter(frames.is_own, stack)) or stack:
        innermost.setdefault(frame.function or frame.offset, frame.line or frame.offset)
    return tuple(innermost.items())


def _sum(group: list[Finding]) -> Finding:
    return replace(
        group[0],
        count=sum(finding.count for finding in group),
        bytes=sum(finding.bytes for finding in group),
        dependents=[each for finding in group for each in finding.dependents],
        descriptors=[each for finding in group for each in finding.descriptors],
    )


def dependents_by_line(finding: Finding) -> list[Dependent]:
    """Largest first. The nodes of a tree come from one line by many stacks."""
    lines: dict[str, Dependent] = {}
    for each in finding.dependents:
        line = frames.describe(frames.headline(each.stack), "")
        total = lines.setdefault(line, Dependent(0, 0, each.stack))
        total.count += each.count
        total.bytes += each.bytes
    return sorted(lines.values(), key=lambda total: -total.bytes)
