"""The table and the test for a rise, on simulated processes."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.analysis.descriptors import DescriptorEvent, DescriptorTable, Origin
from memtrace.analysis.descriptors_growth import Counts, rise_per_second
from memtrace.analysis.events import EVENT, Family

MIN_LIFE = 10


def event(kind, number, site=0):
    """Each site has a thread of its own, and another closes."""
    return np.array([(0, number, number, site, site + 1, kind, Family.DESCRIPTOR, 0)], EVENT)


@given(st.integers(0, 1 << 32))
def test_late_and_unseen_closes_never_blame_the_wrong_site(seed):
    choices = random.Random(seed)
    table, truth, late = DescriptorTable({}), {}, []

    def links():
        return {number: f"/file{site}" for number, site in truth.items()}

    listed = None
    for site in range(1, 80):
        action = choices.choice(["open", "open", "replace", "close", "report", "unseen", "list"])
        if action == "open":
            number = min(set(range(3, 100)) - truth.keys())
            truth[number] = site
            table.apply(event(DescriptorEvent.OPENED, number, site))
        elif action == "report" and late:
            table.apply(event(DescriptorEvent.CLOSED, late.pop(choices.randrange(len(late)))))
        elif action == "list" and listed is None:
            table.expect_list()
            listed = links()
        elif action == "list":
            table.compare(listed, 0)
            listed = None
        elif truth and action != "report":
            number = choices.choice(sorted(truth))
            del truth[number]
            late += [number] * (action == "close")
            if action == "replace":
                truth[number] = site
                table.apply(event(DescriptorEvent.REPLACED, number, site))
    for number in late:
        table.apply(event(DescriptorEvent.CLOSED, number))
    table.expect_list()
    table.compare(links(), 0)

    assert {held.number: held.site for held in table.confirmed()} == truth
    assert all(held.origin is Origin.CALL for held in table.confirmed())


def verdict(lives, now):
    """`lives` are times of opening and closing; tracing begins at 0."""
    counts, earlier = Counts(), Counts()
    starts, ends = np.array(lives).T
    for second in range(now + 1):
        is_open = (starts <= second) & (second < ends)
        counts.add(second, int((is_open & (starts >= 0)).sum()))
        earlier.add(second, int((is_open & (starts < 0)).sum()))
    opened = sorted(start for start, end in lives if 0 <= start <= now < end)
    return rise_per_second(opened, counts, earlier, now, MIN_LIFE)


def clients(seed, rate, life, start, end):
    choices = random.Random(seed)
    times = [choices.uniform(start, end) for _ in range(int(rate * (end - start)))]
    return [(time, time + choices.expovariate(1 / life)) for time in times]


def leak(period, start, end):
    return [(time, np.inf) for time in np.arange(start + 0.1, end, period)]


@pytest.mark.parametrize(
    ("lives", "now", "rate"),
    [
        (leak(1, 0, 11), 11, 1),
        (leak(60, 0, 600), 600, 1 / 60),
        (leak(1, 0, 3000), 3000, 1),
        (leak(5, 0, 60) * 10, 60, 2),
        ([(0, np.inf), *leak(1, 500, 600)], 600, 1),
        (leak(1, 0, 300) + clients(1, 50, 1, -10, 300), 300, 1),
    ],
    ids=["quick", "slow", "long", "in bursts", "late", "among clients"],
)
def test_leak_has_its_rate(lives, now, rate):
    assert verdict(lives, now) == pytest.approx(rate, rel=0.35)


@pytest.mark.parametrize(
    ("lives", "now"),
    [
        (leak(0.01, 0, 1), 30),
        (leak(0.5, 0, 15), 30),
        (leak(10, 0, 30), 30),
        (leak(1, 0, 8), 8),
        ([(time, time + 15) for time in np.arange(0, 60, 0.1)], 25),
        ([(time, time + 100) for time in np.arange(-100, 60, 0.5)], 60),
    ],
    ids=["pool", "slow pool", "a few", "young", "fixed life", "turnover"],
)
def test_no_leak(lives, now):
    assert verdict(lives, now) is None


@pytest.mark.parametrize(("rate", "life"), [(0.5, 20), (5, 5), (2, 60), (20, 2)])
def test_steady_stream_of_clients_is_no_leak(rate, life):
    runs = [(clients(seed, rate, life, -8 * life, 120), 20 + 2 * seed) for seed in range(50)]

    assert [now for lives, now in runs if verdict(lives, now)] == []
