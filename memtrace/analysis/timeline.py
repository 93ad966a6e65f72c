"""Live bytes over time, in a bounded number of points."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_POINTS = 256
_SITES_PER_POINT = 16


class Point(NamedTuple):
    seconds: float
    live_bytes: int
    sites: dict[int, int]


class History:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._interval = 0.01

    def is_due(self, seconds: float) -> bool:
        return not self.points or seconds - self.points[-1].seconds >= self._interval

    def add(self, seconds: float, by_site: NDArray[np.int64]) -> None:
        holding = np.flatnonzero(by_site)
        if len(holding) > _SITES_PER_POINT:
            holding = holding[
                np.argpartition(by_site[holding], -_SITES_PER_POINT)[-_SITES_PER_POINT:]
            ]
        largest = dict(zip(holding.tolist(), by_site[holding].tolist(), strict=True))
        self.points.append(Point(seconds, int(by_site.sum()), largest))
        if len(self.points) == MOST_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [max(pair, key=lambda point: point.live_bytes) for pair in pairs]
            self._interval = seconds / len(self.points)
