"""What a report comes to: the order of its findings, those that fail, and one line for it all."""

from collections import Counter

from memtrace.report.kinds import KINDS
from memtrace.report.model import Finding, Report
from memtrace.report.wording import counted, listed

_RANK = {kind: rank for rank, kind in enumerate(KINDS)}


def ranked(findings: list[Finding]) -> list[Finding]:
    """Errors in the order in which they happened, then the rest, largest first."""

    def rank(finding: Finding) -> tuple[float, ...]:
        if _RANK[finding.kind] < _RANK["leak"]:
            return finding.probable, 0, finding.time or 0, -finding.bytes
        return finding.probable, 1, -total_bytes(finding), -finding.count

    return sorted(findings, key=rank)


def total_bytes(finding: Finding) -> int:
    return finding.bytes + sum(dependent.bytes for dependent in finding.dependents)


def fails(finding: Finding, report: Report) -> bool:
    return not finding.probable and (report.fail_on is None or finding.kind in report.fail_on)


def failures(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if fails(finding, report)]


def verdict(report: Report, findings: list[Finding]) -> str:
    """Says "no problems" only of a complete check, and names what the mode cannot see.

    `findings` are those of the report, as the reader is to see them listed.
    """
    tally = Counter((finding.probable, str(finding.kind)) for finding in findings)
    found = [
        counted(tally[probable, kind], adjective + info.title, adjective + info.plural)
        for probable, adjective in ((False, ""), (True, "probable "))
        for kind, info in KINDS.items()
        if tally[probable, kind]
    ]
    if found:
        line = f"found {listed(found)}" + ("" if report.complete else ", in an INCOMPLETE check")
    else:
        line = "no problems found" if report.complete else "INCOMPLETE check, with no findings"
    if report.summary.suppressed:
        line += f" ({report.summary.suppressed:,} suppressed)"
    if report.unchecked:
        line += f"; not checked: {', '.join(report.unchecked)}"
    return line
