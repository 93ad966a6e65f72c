"""Spaces out recurring work, so that its cost stays a small share of the time."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Pace:
    def __init__(self, share: float, clock: Callable[[], float], first_after: float = 0) -> None:
        """`clock` measures the cost."""
        self._share, self._clock = share, clock
        self._next = time.monotonic() + first_after

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def turn(self, shortest_wait: float, longest_wait: float = math.inf) -> Iterator[None]:
        started = self._clock()
        yield
        wait = min(max(shortest_wait, (self._clock() - started) / self._share), longest_wait)
        # A fixed period could beat with one of the program's, and show a rise that is not there.
        self._next = time.monotonic() + wait * random.uniform(0.6, 1.4)
