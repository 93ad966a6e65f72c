import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.analysis.estimates import error_bytes, estimate

INTERVAL = 512 * 1024
RUNS = 4000


def sampled_runs(blocks):
    """Samples the same heap, given as {size: count}, many times. Each run acts as a site."""
    random = np.random.default_rng(1)
    runs, sizes = [], []
    for size, count in blocks.items():
        taken = random.binomial(count, 1 - np.exp(-size / INTERVAL), RUNS)
        runs.append(np.repeat(np.arange(RUNS), taken))
        sizes.append(np.full(taken.sum(), size))
    found = estimate(np.concatenate(runs), np.concatenate(sizes), INTERVAL)
    totals, variances, counts = np.zeros((3, RUNS))
    totals[found.sites], variances[found.sites] = found.bytes, found.variance
    counts[found.sites] = found.count
    return totals, variances, counts


@pytest.mark.parametrize(
    "blocks",
    [
        {64: 10_000},
        {64: 32_000},
        {2048: 2_500},
        {2048: 25_000},
        {300_000: 20},
        {32: 500_000, 4000: 5_000, 700_000: 30, 50_000_000: 1},
    ],
)
def test_estimates_are_unbiased_and_error_bars_hold_as_often_as_claimed(blocks):
    truth = sum(size * count for size, count in blocks.items())
    totals, variances, counts = sampled_runs(blocks)
    errors = [error_bytes(*pair, INTERVAL) for pair in zip(totals, variances, strict=True)]
    assert totals.mean() == pytest.approx(truth, rel=0.04)
    assert counts.mean() == pytest.approx(sum(blocks.values()), rel=0.04)
    assert np.mean(abs(totals - truth) <= errors) >= 0.95


def test_error_bars_are_no_wider_than_needed():
    totals, variances, _ = sampled_runs({2048: 100_000})
    assert error_bytes(totals[0], variances[0], INTERVAL) < 2.2 * totals.std()


def test_a_block_that_is_certain_to_be_sampled_has_no_error():
    found = estimate(np.array([7]), np.array([10**8]), INTERVAL)
    assert (found.bytes[0], found.count[0]) == (10**8, 1)
    assert error_bytes(found.bytes[0], found.variance[0], INTERVAL) == 0


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2**47))), st.integers(1, 2**40))
def test_a_sample_stands_for_at_least_itself(samples, interval):
    sites, sizes = np.array(samples, np.uint64).reshape(-1, 2).T
    found = estimate(sites, sizes, interval)
    assert found.sites.tolist() == sorted(set(sites.tolist()))
    assert (found.weights >= sizes).all()
    assert (found.count >= found.samples).all()
    assert (np.isfinite(found.variance) & (found.variance >= 0)).all()
