"""The search, against modelled programs."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.analysis.bisect_sites import FILLS, UNSEEN, Divergence, NoiseError, Search, Site
from memtrace.analysis.bisection import first_range, smallest_group

SIZE = 64


class Model:
    """Differs when every (site, offset) of one of the `faults` has the fill, or by `noise`."""

    def __init__(self, count, faults=(), noise=lambda run: False):
        self.sites = {}
        self.runs = 0
        self._all = {key: Site((key,), SIZE) for key in range(count)}
        self._faults, self._noise = faults, noise

    def run(self, plan, hurried=False):
        self.runs += 1
        if plan.sites is not None:
            self.sites |= self._all
        chosen = plan.sites or {}
        struck = any(
            all(offset in chosen.get(site, plan.otherwise) for site, offset in fault)
            for fault in self._faults
        )
        return Divergence("stdout", "a", "b") if struck or self._noise(self.runs) else None

    def say(self, text):
        pass


def search(model):
    found = Search(model)
    found.run()
    return found


@given(st.data(), st.integers(1, 5000))
def test_a_group_is_found_in_logarithmic_tests(data, count):
    wanted = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    tests = []
    group = smallest_group(range(count), lambda part: tests.append(1) or wanted <= set(part))
    assert set(group) == wanted
    assert len(tests) <= len(wanted) * (math.log2(count) + 2)


@given(
    st.integers(0, 10**6), st.integers(1, 10**4), st.integers(0, 10**6), st.sampled_from([any, all])
)
def test_a_field_is_found_whether_one_byte_or_all_are_needed(start, length, after, needed):
    end, tests = start + length, []

    def differs(part):
        tests.append(part)
        if needed is all:
            return part.start <= start and end <= part.stop
        return part.start < end and start < part.stop

    assert first_range(range(end + after), differs) == range(start, end)
    assert len(tests) < 70


def test_a_clean_verdict_takes_the_control_and_a_run_for_each_fill():
    model = Model(1000)
    assert search(model).culprits == []
    assert model.runs == 1 + len(FILLS)


@given(st.data(), st.integers(6, 3000), st.lists(st.integers(1, 2), min_size=1, max_size=3))
def test_exactly_the_faulty_sites_and_bytes_are_blamed(data, count, sizes):
    sites = random.Random(data.draw(st.integers())).sample(range(count), sum(sizes))
    places = [(site, data.draw(st.integers(0, SIZE - 1))) for site in sites]
    rest = iter(places)
    model = Model(count, [[next(rest) for _ in range(size)] for size in sizes])
    blamed = {(each.site, *each.ranges) for each in search(model).culprits}
    assert blamed == {(site, range(offset, offset + 1)) for site, offset in places}
    assert model.runs <= len(places) * (math.log2(count) + 34) + 6


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.3, 0.5, 0.7, 0.95])
def test_random_noise_is_never_blamed_on_a_site(rate):
    chance, refusals = random.Random(1), 0
    for _ in range(2000):
        try:
            assert search(Model(3, noise=lambda _: chance.random() < rate)).culprits == []
        except NoiseError:
            refusals += 1
    assert refusals > 2000 * rate


@given(st.integers(1, 12), st.integers(0, 11), st.integers(1, 11), st.integers(1, 40))
def test_periodic_noise_is_never_blamed_on_a_site(period, phase, width, count):
    found = Search(Model(count, noise=lambda run: (run + phase) % period < width))
    try:
        found.run()
    except NoiseError:
        assert found.culprits == []
    assert found.culprits == []


@given(st.integers(1, 60))
def test_one_stray_run_blames_no_bystander(stray):
    found = Search(Model(50, [[(17, 5)]], noise=lambda run: run == stray))
    try:
        found.run()
    except NoiseError:
        assert stray < 45
    assert {each.site for each in found.culprits} <= {17}


def test_a_site_that_never_shows_is_still_a_finding():
    found = search(Model(10, [[(99, 0)]]))
    assert [each.site for each in found.culprits] == [UNSEEN]
    assert found.gaps


def test_the_search_gives_up_on_a_flood_and_says_so():
    found = search(Model(100, [[(site, 0)] for site in range(100)]))
    assert len(found.culprits) == 32
    assert "more sites" in found.gaps[0]
