"""What changed between two reports, matched across builds in which lines and addresses moved."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from memtrace.report.identity import Identifier, Identity, Names
from memtrace.report.model import Finding, Report, Site

Subject = TypeVar("Subject", Finding, Site)
State = Literal["new", "grown", "fixed", "shrunk", "same"]


@dataclass(eq=False)
class Item(Generic[Subject]):
    """The findings or sites of one report that differ only in their addresses."""

    subject: Subject
    kind: str
    identity: Identity
    count: int
    bytes: int
    error: float  # of an estimate; 0 where the count is exact


class Change(NamedTuple, Generic[Subject]):
    state: State
    item: Item[Subject]  # the new one, unless it is fixed
    before: Item[Subject] | None


_Rule = Callable[[Names, Names, tuple[int, int]], Hashable]
# Each round pairs what the stricter rounds before it left over.
_ROUNDS: list[_Rule] = [
    lambda path, source, amount: (path, source, amount),
    lambda path, source, amount: (path, source),
    lambda path, source, amount: (path, source[:1]),  # a caller's line was edited
    lambda path, source, amount: (path, amount),  # the line itself was
    # The callers were renamed or rearranged.
    lambda path, source, amount: (path[:1], source[:1], amount) if any(source) else object(),
]


def finding_changes(old: Report, new: Report) -> list[Change[Finding]]:
    return _changes(_findings(old), _findings(new), bool(old.excerpts and new.excerpts))


def site_changes(old: Report, new: Report) -> list[Change[Site]]:
    return _changes(_sites(old), _sites(new), with_source=False)


def _findings(report: Report) -> list[Item[Finding]]:
    identifier = Identifier(report)
    errors = {site.stack: site.error_bytes for site in report.sites if site.error_bytes}
    return _merged(
        Item(
            finding,
            # A stale pointer in a leaked block decides which of the two another one is.
            "leak" if finding.kind == "indirect-leak" else finding.kind,
            identifier.of_finding(finding),
            finding.count,
            finding.bytes,
            errors.get(finding.stacks.allocated, 0) if errors else 0,
        )
        for finding in sorted(report.findings, key=lambda each: each.kind == "indirect-leak")
    )


def _sites(report: Report) -> list[Item[Site]]:
    identify = Identifier(report).of_stack
    return _merged(
        Item(
            site, "", identify(site.stack), site.live_count, site.live_bytes, site.error_bytes or 0
        )
        for site in report.sites
        if site.live_bytes
    )


def _merged(items: Iterable[Item[Subject]]) -> list[Item[Subject]]:
    """An unrolled loop makes several stacks of one line."""
    merged: dict[Hashable, Item[Subject]] = {}
    for item in items:
        key = item.kind, item.identity, getattr(item.subject, "probable", False)
        if (first := merged.setdefault(key, item)) is not item:
            first.count += item.count
            first.bytes += item.bytes
            first.error = math.hypot(first.error, item.error)
    return sorted(merged.values(), key=lambda item: item.identity.lines)


def _changes(
    old: list[Item[Subject]], new: list[Item[Subject]], with_source: bool
) -> list[Change[Subject]]:
    changes: list[Change[Subject]] = []
    for rule in _ROUNDS:
        waiting: dict[Hashable, deque[Item[Subject]]] = defaultdict(deque)
        for key, item in _keyed(old, rule, with_source):
            waiting[key].append(item)
        unmatched = []
        for key, item in _keyed(new, rule, with_source):
            if candidates := waiting.get(key):
                before = candidates.popleft()
                changes.append(Change(_state(before, item), item, before))
            else:
                unmatched.append(item)
        left = {item for candidates in waiting.values() for item in candidates}
        old, new = [item for item in old if item in left], unmatched
    changes += [Change("new", item, None) for item in new]
    changes += [Change("fixed", item, None) for item in old]
    return sorted(changes, key=_magnitude, reverse=True)


def _keyed(
    items: list[Item[Subject]], rule: _Rule, with_source: bool
) -> Iterator[tuple[Hashable, Item[Subject]]]:
    for item in items:
        source = item.identity.source if with_source else ()
        yield (item.kind, rule(item.identity.path, source, (item.count, item.bytes))), item


def _state(before: Item[Subject], after: Item[Subject]) -> State:
    noise = math.hypot(before.error, after.error)
    more_blocks = after.count > before.count and not noise
    if after.bytes - before.bytes > noise or more_blocks:
        return "grown"
    return "shrunk" if before.bytes - after.bytes > noise else "same"


def _magnitude(change: Change[Subject]) -> int:
    return abs(change.item.bytes - (change.before.bytes if change.before else 0))
