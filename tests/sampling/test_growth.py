"""Verdicts on simulated processes. Time is in growth windows, and memory in samples."""

import numpy as np
import pytest
from simulation import (
    SAMPLE,
    batch,
    fixed_cache,
    leak,
    memo,
    outcome,
    queue_cache,
    random_cache,
    verdicts,
    watch,
)

from memtrace.analysis.estimates import estimate
from memtrace.analysis.growth import Growth
from memtrace.analysis.history import WINDOWS_KEPT, Footprint, History

SHORT_RUN = 20 / 12
COPIES = 200  # sites of one shape in one process are as many independent trials


@pytest.mark.parametrize("rate", [40, 300])
def test_a_steady_rise_is_growth_but_only_after_a_whole_window(rate):
    assert set(outcome([leak(rate)] * COPIES, 0.99, seed=1)[0]) == {"too-early"}
    assert set(outcome([leak(rate)] * COPIES, SHORT_RUN, seed=1)[0]) == {"growing"}


def test_a_leak_too_slow_to_show_in_one_window_is_found_in_time():
    last, ever = outcome([leak(2)] * COPIES, 25, seed=2, looks=8)
    assert ever.all()
    assert np.mean(last == "growing") > 0.9


def test_a_verdict_of_growth_does_not_flicker():
    seen = np.array([verdicts(each, 50) for time, each in watch([leak(60)] * 50, 8, 3) if time > 2])
    assert np.mean(seen == "growing") > 0.999


@pytest.mark.parametrize("size", [20, 76, 400])
@pytest.mark.parametrize(
    ("shape", "time"),
    [(queue_cache, 0.1), (queue_cache, 0.75), (fixed_cache, 0.8), (random_cache, 0.4), (memo, 0.2)],
)
def test_a_cache_that_levels_off_within_the_window_never_grows(shape, time, size):
    last, ever = outcome([shape(size, time)] * COPIES, 2.5, seed=4)
    assert not ever.any()
    assert np.mean(last == "plateau") > 0.85


@pytest.mark.parametrize("shape", [queue_cache, fixed_cache])
def test_growth_is_withdrawn_when_a_slow_cache_is_full_at_last(shape):
    last, ever = outcome([shape(150, 2)] * COPIES, 3, seed=5)
    assert ever.all()
    assert "growing" not in last


@pytest.mark.parametrize("size", [20, 200])
@pytest.mark.parametrize("period", [1 / 24, 0.3, 0.6, 0.85])
def test_a_batch_that_fills_and_empties_is_churn(size, period):
    last, ever = outcome([batch(size, period)] * 50, 4.5 * max(period, 0.5), seed=6)
    assert not ever.any()
    assert np.mean(last == "churn") > 0.8


def test_a_batch_longer_than_the_window_is_known_after_its_first_round():
    looks = watch([batch(100, 2.5)] * 50, 10, seed=7, looks=12)
    assert not any("growing" in each.verdicts for time, each in looks if time > 2.5)


def test_a_batch_that_keeps_some_of_each_round_grows():
    assert outcome([batch(200, 0.1, kept=0.2)] * 20, 5, seed=8)[1].all()


def test_a_small_steady_site_keeps_its_verdict():
    looks = watch([random_cache(14, 0.01)] * 50, 5, seed=13)
    seen = np.array([verdicts(each, 50) for time, each in looks if time > 2])
    assert np.mean(seen[1:] != seen[:-1]) < 0.005


def test_sampling_noise_is_never_growth():
    steady = [random_cache(size, time) for size in (1, 5, 20, 80) for time in (0.02, 0.3)]
    assert not outcome(steady * 15, 40, seed=9, looks=8)[1].any()


@pytest.mark.parametrize("seed", range(10))
def test_the_service_workload(seed):
    shapes = [leak(50), leak(50), queue_cache(76, 0.03), random_cache(0.01, 0.0001)]
    last, ever = outcome(shapes, SHORT_RUN, seed, attach_at=0.1)
    assert last[:2].tolist() == ["growing", "growing"]
    assert not ever[2:].any()


@pytest.mark.parametrize("pool", [queue_cache(200, 3), random_cache(400, 6)])
@pytest.mark.parametrize("beside", [0, 5, 60, 600])
def test_a_pool_that_turns_over_after_a_late_attach_never_grows(pool, beside):
    assert not outcome([pool, leak(beside)], 3.5, seed=10, attach_at=50)[1][0]


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_that_moves_the_processs_size_does_not_confirm_such_a_pool(seed):
    shapes = [queue_cache(200, 4), batch(200, 0.42)]
    assert not outcome(shapes, SHORT_RUN, seed, attach_at=5 + seed / 10)[1].any()


@pytest.mark.parametrize("gives_memory_back", [False, True])
def test_a_larger_batch_does_not_hide_a_leak(gives_memory_back):
    large = batch(200, 0.3)
    if not gives_memory_back:
        large.held = lambda _: 200
    assert outcome([leak(50), large], 3, seed=14, attach_at=5)[0][0] == "growing"


def test_a_leak_beside_such_a_pool_is_undecided_until_the_pool_has_turned_over():
    looks = list(watch([queue_cache(200, 3), leak(60)], 6, seed=11, attach_at=50))
    assert any(each.undecided == [0, 1] for _, each in looks)
    assert looks[-1][1].verdicts == ["plateau", "growing"]


@pytest.mark.parametrize("outside", [0, 300])
def test_growth_outside_malloc_is_told_apart(outside):
    *_, (_, last) = watch([leak(100)], 2, seed=12, attach_at=1, outside=lambda t: outside * t)
    assert last.process_rate == pytest.approx((100 + outside) * SAMPLE, rel=0.01)
    assert last.explained_rate == pytest.approx(100 * SAMPLE, rel=0.25)
    assert last.rates[0] == pytest.approx(100 * SAMPLE, rel=0.25)
    assert last.grows_elsewhere == bool(outside)


@pytest.mark.parametrize("factor", [1.5, 2])
@pytest.mark.parametrize(("full_at", "verdict"), [(np.inf, "growing"), (1.2, "plateau")])
def test_a_vector_that_only_grows_is_growth_though_it_rises_in_steps(factor, full_at, verdict):
    growth = Growth(1, SAMPLE, late=False)
    for now in np.arange(0, 3, 1 / 24):
        content = int(60 * SAMPLE * min(now, full_at)) + 4 * SAMPLE
        capacity = factor ** np.ceil(np.log(content) / np.log(factor))
        live = estimate(np.array([1]), np.array([capacity]), SAMPLE)
        footprint = Footprint(content, int(capacity))
        last = growth.judge(now, live, np.array([now]), np.array([False]), footprint)
    assert last.verdicts == [verdict]


def test_a_buffer_that_is_resized_again_and_again_grows():
    growth = Growth(1, SAMPLE, late=False)
    for now in np.arange(0, 1.2, 1 / 24):
        size = int(30 * SAMPLE * now) + 1
        live = estimate(np.array([1]), np.array([size]), SAMPLE)
        last = growth.judge(now, live, np.array([now]), np.array([False]), Footprint(size, size))
    assert last.verdicts == ["growing"]


def test_history_is_bounded_and_forgets_no_recent_peak():
    history, longest = History(window=1), 0
    times = np.concatenate([np.arange(0, 5, 0.01), np.geomspace(5, 4 * WINDOWS_KEPT, 300)])
    for index, now in enumerate(times):
        size = 9 * SAMPLE if index == 123 else SAMPLE
        live = estimate(np.array([1]), np.array([size]), 1)
        past = history.add(now, live, np.array([now]), Footprint(0, 0))
        longest = max(longest, len(past.ages))
        assert not 123 <= index < 700 or past.high.max() == 9 * SAMPLE
    assert longest < 150
    assert past.ages[0] < 1.2 * WINDOWS_KEPT
