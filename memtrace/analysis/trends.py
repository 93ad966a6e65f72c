"""Tests of how sites have changed over one span of time, for all sites at once.

A rise is measured in standard errors of sampling. A site must pass strict tests to be called
growing and only lenient ones to stay so, which keeps a verdict from flickering.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.estimates import Floats
from memtrace.analysis.history import Past

Flags = NDArray[np.bool_]

CERTAIN, CLEAR, LIKELY = 4.0, 3.0, 2.0  # standard errors; 4 takes 16 samples that all stay
_LEAST_RELATIVE_RISE = 0.1
# What the last part of a span must show: a share of the mean rate, and standard errors of rise.
_RECENT_PARTS = {1 / 2: (0.85, CLEAR), 1 / 4: (0.7, LIKELY), 1 / 8: (0.5, 1.0)}
_SLOWED = 0.75
_STEP = 1.3  # containers grow their buffers by half or more


class Trend:
    def __init__(self, past: Past, span: float, grain: Floats) -> None:
        """`grain` is each site's variance per byte that comes or goes."""
        self._past, self._grain = past, grain
        self._start = min(past.row(span), len(past.ages) - 2)
        self.span = float(past.ages[self._start])
        self.rise: Floats = past.rise(self._start)
        self._rise_from_floor: Floats = past.level[-1] - past.floor[self._start]
        self.rate = self.rise / self.span
        self._noise = self._noise_of(past.turnover(self._start))

    def exceeds(self, errors: float) -> Flags:
        return np.greater(self.rise, errors * self._noise)

    def sets_record(self, errors: float | Floats) -> Flags:
        """A batch that fills again, or a steady site on a lucky day, has been this high before."""
        past, start = self._past, self._start
        # A peak soon after the start, such as loading, must not hide a rise that lasts longer.
        recent = past.ages[: start + 1] < past.ages[0] - self.span / 1.5
        former = past.high[: start + 1][recent].max(axis=0, initial=0)
        drop = np.maximum(former - past.level[start], 0)
        noise = self._noise_of(past.turnover(start) + 2 * drop)
        passed: Flags = self.rise - drop > errors * noise
        return passed

    def starts_growing(self, window: float) -> Flags:
        past, start = self._past, self._start
        passed = self.sets_record(CERTAIN)
        passed &= self.rise >= _LEAST_RELATIVE_RISE * past.level[start]
        if not passed.any():
            return passed
        passed &= past.floor[self._row(7 / 8)] > past.floor[start]
        for first, last in pairwise(map(self._row, (1, 3 / 4, 1 / 2, 1 / 4, 0))):
            passed &= past.floor[last] - past.floor[first] > self.rise / 16
        # The process's size has no sampling noise, so it decides who gets the benefit of the doubt.
        first, middle, last = past.resident[[start, self._row(1 / 2), -1]]
        doubt = 1 if last - middle >= 0.9 * (middle - first) > 0 else -0.5
        for part, (share, errors) in _RECENT_PARTS.items():
            recent = self.last(part)
            expected = share * self.rate * recent.span
            passed &= recent.rise >= expected - doubt * self._noise_of(expected * (1 - part))
            # A cache that has begun to evict can rise by chance, but not by this much.
            evicted = self._noise_of(past.gone(recent._start))
            passed &= recent.rise > errors * recent._noise + CLEAR * evicted
        return passed & ~self._has_slowed(window / 8, 1) & ~self._was_faster(doubt)

    def keeps_growing(self, window: float) -> Flags:
        recent = self.last(1 / 2)
        steady: Flags = recent._rise_from_floor > np.maximum(LIKELY * recent._noise, self.rise / 8)
        return steady & ~self._has_slowed(window / 4, CLEAR) & ~self._was_faster(CERTAIN)

    def has_levelled_off(self) -> Flags:
        recent = self.last(1 / 2)
        return (self.rise - 2 * recent.rise > LIKELY * self._noise) & ~recent.exceeds(LIKELY)

    def shows_in_footprint(self, strictly: bool) -> Flags:
        """Whether the process has grown by more than the other sites can account for.

        After a late attach, a pool that replaces its old blocks rises just as a leak does,
        because their frees are invisible. Only the process's size tells the two apart.
        """
        past = self._past
        others, noise = self._other_sites()
        readings = [self._without_batches(series) for series in (past.resident, past.mapped)]
        if not strictly:
            swing = float((np.maximum.accumulate(past.total) - past.total).max())
            grown = max(rise for rise, _ in readings)
            return grown - others + 3 * swing > np.maximum(self.rise / 4, noise)
        shown = np.zeros(len(others), np.bool_)
        for grown, scatter in readings:
            least = (CERTAIN + CLEAR) / 2 * np.hypot(noise, scatter)
            shown |= grown - others > np.maximum(0.7 * self.rise, least)
        return shown

    def fills_buffer(self, column: int) -> bool:
        """Whether the site is a buffer that doubles as it fills: a vector that only grows.

        It stays flat between steps, while the process gains pages at the pace that they imply.
        """
        past, level = self._past, self._past.level[:, column]
        steps = np.flatnonzero(level[1:] > _STEP * level[:-1]) + 1
        if len(steps) < 3 or past.ages[steps[-3:]][0] < self.span / 2:
            return False
        earlier, last = steps[-2:]
        if past.ages[steps[0]] < self.span or level[-1] < level[last]:
            return False
        others, noise = (values[column] for values in self._other_sites())
        gained = self.steady_rise(past.resident) - others
        recently = past.resident[-1] - past.resident[self._row(1 / 4)]
        pace = gained / self.span
        room_before, room_now = (level[step] - level[step - 1] for step in (earlier, last))
        return bool(
            gained > CERTAIN * max(noise, CERTAIN * self._grain[column])
            and recently - others / 4 > gained / 8
            and 1 / 2 < pace * (past.ages[earlier] - past.ages[last]) / room_before < 2
            and pace * past.ages[last] < 1.5 * room_now
        )

    def steady_rise(self, series: Floats) -> float:
        """A rise that both halves share, so that one jump, such as a thread's stack, is none."""
        first, middle, last = series[[self._start, self._row(1 / 2), -1]]
        return float(min(last - first, 3 * (middle - first), 3 * (last - middle)))

    def total(self) -> tuple[float, float]:
        """The rise of all sites together, and its standard error."""
        past = self._past
        return past.total[-1] - past.total[self._start], float(np.linalg.norm(self._noise))

    def _climbers(self) -> Flags:
        """The sites that have risen without falling on the way."""
        past, start = self._past, self._start
        only_rises = past.gone(start) < self.rise / 10
        fall = (past.level - past.floor)[start:].max(axis=0)
        has_fallen = fall > CERTAIN * self._noise_of(past.level[start:].max(axis=0))
        climbers: Flags = (self.exceeds(CLEAR) | only_rises & self.exceeds(LIKELY)) & ~has_fallen
        return climbers

    def _without_batches(self, size: Floats) -> tuple[float, float]:
        """The steady rise of the process's size, and how far it scatters around a straight line.

        If the allocator gives memory back, the size goes up and down with each batch. A fit finds
        how closely it does, and that part is taken out.
        """
        past, start = self._past, self._start
        batches = past.total - past.level[:, self._climbers()].sum(axis=1)
        terms = np.column_stack(
            [batches, past.ages * self.rate.max(), np.full_like(size, size[-1])]
        )
        share = np.linalg.lstsq(terms[start:], size[start:])[0][0].clip(0, 2)
        rest = size - share * batches
        fitted = np.polyval(np.polyfit(past.ages[start:], rest[start:], 1), past.ages[start:])
        return self.steady_rise(rest), float(np.std(rest[start:] - fitted)) * 2**0.5

    def _other_sites(self) -> tuple[Floats, Floats]:
        """For each site, the rise of all the others and its standard error.

        Those that merely fluctuate are left out, unless they rise as a group.
        """
        counted = self._climbers()
        variance = self._noise**2
        rest = float(self.total()[0] - self.rise[counted].sum())
        rest_variance = float(variance[~counted].sum())
        if rest <= CLEAR * rest_variance**0.5:
            rest = rest_variance = 0
        rises, variances = self.rise * counted, variance * counted
        others_variance = np.maximum(rest_variance + variances.sum() - variances, 0)
        return rest + rises.sum() - rises, np.sqrt(others_variance)

    def _has_slowed(self, shortest: float, errors: float) -> Flags:
        past, age = self._past, self.span / 2
        slowed = np.zeros(len(self.rise), np.bool_)
        while age > 0.9 * shortest:
            row = past.row(age)
            expected = _SLOWED * self.rate * past.ages[row]
            noise = self._noise_of(np.maximum(expected, past.turnover(row)))
            slowed |= past.level[-1] - past.floor[row] < expected - errors * noise
            age /= 2
        return slowed

    def _was_faster(self, errors: float) -> Flags:
        """A cache that fills by random keys never quite stops rising; it only gets slower."""
        longer = Trend(self._past, 2 * self.span, self._grain)
        expected = 0.9 * longer.rate * self.span
        return np.less(self._rise_from_floor, expected - errors * longer._noise / 2)

    def last(self, part: float) -> "Trend":
        return Trend(self._past, part * self.span, self._grain)

    def _row(self, part: float) -> int:
        return self._past.row(part * self.span)

    def _noise_of(self, turnover: Floats) -> Floats:
        return np.sqrt(self._grain * np.maximum(turnover, 0))
