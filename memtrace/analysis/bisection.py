"""Narrows a cause down with a test that is costly to run."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

BYTES_TRIED_SINGLY = 16


def _least(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The least number from `low` for which `holds`. It does for `high`, which is not tried."""
    return bisect_left(range(high), True, low, key=holds)


def smallest_group(candidates: Sequence[T], differs: Callable[[list[T]], bool]) -> list[T]:
    """Candidates that make a difference together, given that all do and none does not.

    The shortest prefix that makes one ends in a member; any others lie before it.
    """
    group: list[T] = []
    rest = list(candidates)
    while rest and not (group and differs(group)):
        del rest[_least(1, len(rest), lambda length: differs(group + rest[:length])) :]
        group.append(rest.pop())
    return group


def first_range(within: range, differs: Callable[[range], bool]) -> range:
    """The first offsets that make a difference, given that those `within` do.

    Offsets that matter singly are joined to it as long as they follow on.
    """
    low, high = within.start, within.stop
    end = _least(low + 1, high, lambda end: differs(range(low, end)))
    if end - low > 1 and not differs(range(end - 1, end)):
        return range(_least(low + 1, end - 1, lambda at: not differs(range(at, end))) - 1, end)

    def is_idle(offset: int) -> bool:
        return not differs(range(offset, offset + 1))

    start = last = end - 1
    while True:
        stride = 1 if last - start < BYTES_TRIED_SINGLY else last - start
        probe = min(last + stride, high)
        if probe == high or is_idle(probe):
            return range(start, _least(last + 1, probe, is_idle))
        last = probe
