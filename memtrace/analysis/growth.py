"""A verdict for each site of one sampled process: growing, too-early, plateau or churn.

`lost` is for a scan to say, and overrides these.
"""

from dataclasses import dataclass, field

import numpy as np

from memtrace.analysis.estimates import Estimates, Floats, Integers
from memtrace.analysis.history import Footprint, History, Past
from memtrace.analysis.trends import CERTAIN, CLEAR, LIKELY, Flags, Trend
from memtrace.report.model import Verdict

_LARGEST_GRAIN = 512 * 1024
FEW_BLOCKS = 4


@dataclass
class Judgement:
    """The arrays follow `live.sites`. A site with no live sample is churn. Rates are per second."""

    live: Estimates
    verdicts: list[Verdict]
    rates: Floats
    process_rate: float = 0.0
    explained_rate: float = 0.0
    grows_elsewhere: bool = False  # the process grows steadily, and not in sampled blocks
    undecided: list[int] = field(default_factory=list)  # may only be replacing older blocks


class Growth:
    def __init__(self, window: float, sample_bytes: int, late: bool) -> None:
        """`late`: the process may hold blocks from before the sampling."""
        self._window, self._sample_bytes, self._late = window, sample_bytes, late
        self._history = History(window)
        self._growing_over: dict[int, float] = {}  # by site, the span that showed its growth
        self._rising: Integers = np.zeros(0, np.int64)
        self._holding = self._rising

    def judge(
        self, now: float, live: Estimates, born: Floats, never_freed: Flags, footprint: Footprint
    ) -> Judgement:
        """`born` follows the samples, and `never_freed` the sites."""
        past = self._history.add(now, live, born, footprint)
        if not past.ages[0]:
            return Judgement(live, ["too-early"] * len(live.sites), np.zeros(len(live.sites)))
        # A buffer that is resized does not die and come anew.
        buffers = live.samples <= FEW_BLOCKS
        past.survivors[:, buffers] = np.minimum(past.level, past.level[-1])[:, buffers]
        grain = self._grain(live)
        trends = {span: Trend(past, span, grain) for span in self._spans(past)}
        growing, undecided = self._growing(live, trends, past)
        rising = growing | self._is_rising(live, list(trends.values()), never_freed)
        holding = self._is_holding(live, past, min(trends))
        verdicts = np.select(
            [growing, rising, holding], ["growing", "too-early", "plateau"], "churn"
        )
        judgement = Judgement(live, verdicts.tolist(), _rates(list(trends.values())))
        judgement.undecided = live.sites[undecided].tolist()
        self._explain(judgement, past, list(trends.values()), rising)
        return judgement

    def _grain(self, live: Estimates) -> Floats:
        """Whole blocks come and go at random too, which matters when nearly all are sampled."""
        blocks = np.minimum(live.bytes / live.samples, _LARGEST_GRAIN) * (live.samples > FEW_BLOCKS)
        grain: Floats = np.maximum(blocks, self._sample_bytes)
        return grain

    def _spans(self, past: Past) -> list[float]:
        """The window, then ever longer spans, since a slow leak leaves few samples in one."""
        spans = [min(self._window, float(past.ages[0]))]
        while (longer := spans[-1] * 2 ** (1 / 3)) <= past.ages[0]:
            spans.append(longer)
        return spans

    def _growing(
        self, live: Estimates, trends: dict[float, Trend], past: Past
    ) -> tuple[Flags, Flags]:
        """The sites that grow, and those that would if the process's size bore them out."""
        before = np.array([self._growing_over.get(site, 0) for site in live.sites.tolist()])
        over, undecided = np.zeros(len(before)), np.zeros(len(before), np.bool_)
        if self._window not in trends:
            return over > 0, undecided
        for span, trend in reversed(trends.items()):
            starts, stays = trend.starts_growing(self._window), before == span
            if stays.any():
                stays &= trend.keeps_growing(self._window)
            if self._late and (starts | stays).any():
                undecided |= starts
                starts &= trend.shows_in_footprint(strictly=True)
                stays &= trend.shows_in_footprint(strictly=False)
            over[starts | stays] = span
        pairs = zip(live.sites.tolist(), over.tolist(), strict=True)
        self._growing_over = {site: span for site, span in pairs if span}
        growing = over > 0
        large = live.bytes > CERTAIN**2 * self._sample_bytes
        for column in np.flatnonzero(large & (live.samples <= FEW_BLOCKS) & ~growing):
            growing[column] = trends[self._window].fills_buffer(int(column))
        return growing, undecided & ~growing

    def _is_rising(self, live: Estimates, trends: list[Trend], never_freed: Flags) -> Flags:
        errors = np.where(np.isin(live.sites, self._rising), LIKELY, CLEAR)
        rising, levelled = np.zeros((2, len(live.sites)), np.bool_)
        for trend in trends:
            levelled |= trend.has_levelled_off()
            rises = trend.sets_record(errors) & trend.last(1 / 2).sets_record(errors / 2)
            if trend is trends[0]:
                rises |= never_freed & (trend.rise > 0)
            rising |= rises & ~levelled
        self._rising = live.sites[rising]
        return rising

    def _is_holding(self, live: Estimates, past: Past, span: float) -> Flags:
        share = np.where(np.isin(live.sites, self._holding), 1 / 16, 1 / 2)
        holding: Flags = past.floor[past.row(span / 2)] > share * past.level[-1]
        holding &= ~(past.floor < past.level / 16)[past.row(span) :].any(axis=0)  # it has emptied
        self._holding = live.sites[holding]
        return holding

    def _explain(
        self, judgement: Judgement, past: Past, trends: list[Trend], rising: Flags
    ) -> None:
        size, enough = past.resident + past.shared, CERTAIN**2 * _LARGEST_GRAIN
        trend = next((each for each in trends if each.steady_rise(size) > enough), trends[0])
        judgement.process_rate = rate = float(size[-1] - size[past.row(trend.span)]) / trend.span
        judgement.explained_rate = max(0.0, min(rate, float(trend.rate[rising].sum())))
        sampled, noise = trend.total()
        # Small blocks cost the allocator twice their size.
        unexplained = trend.steady_rise(size) - 2 * max(sampled, 0)
        least = max(CLEAR * noise, CERTAIN**2 * self._sample_bytes / 2, enough / 2)
        judgement.grows_elsewhere = bool(past.ages[0] >= self._window and unexplained > least)


def _rates(trends: list[Trend]) -> Floats:
    """Over the shortest span that holds enough samples to tell."""
    return np.select(
        [t.exceeds(CERTAIN) for t in trends], [t.rate for t in trends], trends[-1].rate
    )
