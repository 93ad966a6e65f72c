"""Tells a count of descriptors that keeps rising from a pool that fills, and from turnover."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

_PARTS = 3
_SMALLEST_RISE = 4
_DEVIATIONS = 3
_MOST_POINTS = 1024


class Counts:
    """A count over time. The older that a stretch is, the fewer points it keeps."""

    def __init__(self) -> None:
        self._points = [(-math.inf, 0)]

    def add(self, time: float, count: int) -> None:
        self._points.append((time, count))
        if len(self._points) > _MOST_POINTS:
            del self._points[2 : _MOST_POINTS // 2 : 2]

    def at(self, time: float) -> tuple[float, int]:
        """The last point up to then."""
        return self._points[bisect_right(self._points, (time, math.inf)) - 1]


def rise_per_second(
    opened: Sequence[float], counts: Counts, earlier: Counts, now: float, min_life: float
) -> float | None:
    """None unless a site's count keeps rising.

    `opened` has the times, in order, of its descriptors that are still open. `earlier` counts
    like ones from before tracing began, which the site may merely be replacing.
    """

    def since_closed(time: float) -> int:
        """How many were open then, and are not now."""
        sampled, count = counts.at(time)
        replaced = earlier.at(time)[1] - earlier.at(now)[1]
        return max(0, count - bisect_right(opened, sampled)) + max(0, replaced)

    def rise_over(seconds: float, start: float) -> int | None:
        edges = [start + seconds * part / _PARTS for part in range(_PARTS)]
        kept = [*(bisect_left(opened, edge) for edge in edges), len(opened)]
        closed = [*map(since_closed, edges), 0]
        totals = [a + b for a, b in zip(kept, closed, strict=True)]
        rise = totals[-1] - totals[0]
        steady = all(a < b for series in (kept, totals) for a, b in pairwise(series))
        fading = 2 * _PARTS * (totals[-1] - totals[-2]) < rise
        # Where as many open as close, the count wanders by this much.
        noise = _DEVIATIONS * math.sqrt(2 * max(closed))
        return rise if steady and not fading and rise >= max(_SMALLEST_RISE, noise) else None

    if not opened or now - opened[0] < min_life:
        return None
    start = opened[0]
    while (rise := rise_over(now - start, start)) is None:
        start = (start + now) / 2  # it may have begun to rise only lately
        if now - start < 2 * min_life:
            return None
    return (rise - 0.5) / (now - start)  # a stretch that begins with an opening has half too many
