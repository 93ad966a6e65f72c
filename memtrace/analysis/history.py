"""What each site of one process held over time, in ever less detail the longer ago it was."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.estimates import Estimates, Floats, Integers

WINDOWS_KEPT = 2048  # two weeks of the default window
_POINTS_PER_WINDOW = 16
_POINTS_PER_AGE = 6  # two neighbouring points lie at most a sixth of their age apart


class Footprint(NamedTuple):
    """The process's own memory, in bytes, as the kernel counts it."""

    resident: int  # anonymous, swapped out or not
    mapped: int  # private and writable, touched or not
    shared: int = 0  # resident too, but no allocator's


@dataclass
class _Point:
    time: float
    footprint: Footprint
    sites: Integers
    # Rows for the level, and the least and most since the point before: thinning loses no extreme.
    bytes: NDArray[np.float32]

    def at(self, sites: Integers) -> NDArray[np.float32]:
        _, wanted, known = np.intersect1d(sites, self.sites, True, return_indices=True)
        values = np.zeros((3, len(sites)), np.float32)
        values[:, wanted] = self.bytes[:, known]
        return values

    def absorb(self, earlier: "_Point") -> None:
        sites = np.union1d(self.sites, earlier.sites)
        (level, low, high), (_, low_before, high_before) = self.at(sites), earlier.at(sites)
        self.sites = sites
        self.bytes = np.array([level, np.minimum(low, low_before), np.maximum(high, high_before)])


@dataclass
class Past:
    """A row for each point in time, the present last, and a column for each site now alive."""

    ages: Floats
    level: Floats
    floor: Floats  # the least from then until now
    high: Floats
    survivors: Floats  # the part of `level` that still lives
    total: Floats  # over all sites, those without a column too
    resident: Floats
    mapped: Floats
    shared: Floats

    def row(self, age: float) -> int:
        """The point nearest to that age."""
        return int(np.abs(self.ages - age).argmin())

    def rise(self, row: int) -> Floats:
        rise: Floats = self.level[-1] - self.level[row]
        return rise

    def gone(self, row: int) -> Floats:
        """What lived then, and has been freed since."""
        gone: Floats = self.level[row] - self.survivors[row]
        return gone

    def turnover(self, row: int) -> Floats:
        """The bytes that have come, plus those that have gone. Only they add sampling noise."""
        return self.rise(row) + 2 * self.gone(row)


class History:
    def __init__(self, window: float) -> None:
        self._window = window
        self._points: list[_Point] = []

    def add(self, now: float, live: Estimates, born: Floats, footprint: Footprint) -> Past:
        """Records the present. `born` is the time at which each of the samples was allocated."""
        levels = np.tile(live.bytes.astype(np.float32), (3, 1))
        self._points.append(_Point(now, footprint, live.sites, levels))
        self._thin(now)
        return self._past(live, born)

    def _thin(self, now: float) -> None:
        points = self._points
        while len(points) > 2 and now - points[1].time > WINDOWS_KEPT * self._window:
            del points[0]
        finest = min(self._window, now - points[0].time) / _POINTS_PER_WINDOW
        for index in range(len(points) - 2, 0, -1):
            before, after = points[index - 1], points[index + 1]
            if after.time - before.time <= max(finest, (now - after.time) / _POINTS_PER_AGE):
                after.absorb(points.pop(index))

    def _past(self, live: Estimates, born: Floats) -> Past:
        times = np.array([point.time for point in self._points])
        level, low, high = np.stack([p.at(live.sites) for p in self._points], 1, dtype=np.float64)
        floor = level.copy()
        floor[:-1] = np.minimum(level[:-1], np.minimum.accumulate(low[:0:-1])[::-1])
        cells = np.searchsorted(times[:-1], born) * len(live.sites) + live.places
        arrivals = np.bincount(cells, live.weights, level.size).reshape(level.shape)
        resident, mapped, shared = np.array([p.footprint for p in self._points], np.float64).T
        return Past(
            ages=times[-1] - times,
            level=level,
            floor=floor,
            high=high,
            survivors=np.minimum(arrivals.cumsum(axis=0), level),
            total=np.array([point.bytes[0].sum(dtype=np.float64) for point in self._points]),
            resident=resident,
            mapped=mapped,
            shared=shared,
        )
