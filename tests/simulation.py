"""Sampled processes made of numbers, so that verdicts can be tested over many runs and long times.

Time is counted in growth windows, and memory in samples. A shape gives the times at which a site's
sampled blocks are allocated and freed, and the bytes that the site truly holds at any time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from memtrace.analysis.estimates import estimate
from memtrace.analysis.growth import Growth
from memtrace.analysis.history import Footprint

SAMPLE = 512 * 1024
BLOCK = 2000
LOOKS_PER_WINDOW = 24


@dataclass
class Shape:
    rate: float  # samples allocated per window
    freed_at: Any  # (times of allocation, random) -> times of the frees
    held: Any  # time -> samples' worth of memory


def never(born, _):
    return np.full(len(born), np.inf)


def leak(rate):
    return Shape(rate, never, lambda t: rate * t)


def queue_cache(size, fill_time):
    """Evicts its oldest entry once it is full."""
    return Shape(
        size / fill_time, lambda born, _: born + fill_time, lambda t: size * min(t / fill_time, 1)
    )


def fixed_cache(size, fill_time):
    """Stops taking entries once it is full."""
    full = queue_cache(size, fill_time)
    return Shape(full.rate, lambda born, _: np.where(born < fill_time, np.inf, born), full.held)


def random_cache(size, lifetime):
    """Each entry replaces one at random, so it nears its size ever more slowly."""
    return Shape(
        size / lifetime,
        lambda born, random: born + random.exponential(lifetime, len(born)),
        lambda t: size * -np.expm1(-t / lifetime),
    )


def memo(size, time):
    """Keeps an entry for each key that it has not seen, and new keys get rarer."""
    evicting = random_cache(size, time)

    def freed_at(born, random):
        return np.where(random.random(len(born)) < np.exp(-born / time), np.inf, born)

    return Shape(evicting.rate, freed_at, evicting.held)


def batch(size, period, kept=0.0):
    def freed_at(born, random):
        return np.where(random.random(len(born)) < kept, np.inf, np.ceil(born / period) * period)

    return Shape(size / period, freed_at, lambda t: size * (t / period % 1 + kept * (t // period)))


def watch(shapes, windows, seed, attach_at=0.0, looks=LOOKS_PER_WINDOW, outside=lambda t: 0):
    """Yields the time and the judgement of each look. `outside` is memory that malloc never saw."""
    random = np.random.default_rng(seed)
    parts = []
    for site, shape in enumerate(shapes):
        born = attach_at + windows * random.random(random.poisson(shape.rate * windows))
        parts.append((np.full(len(born), site), born, shape.freed_at(born, random)))
    sites, born, freed = map(np.concatenate, zip(*parts, strict=True))
    first_free = np.array([part[2].min(initial=np.inf) for part in parts])
    growth = Growth(1.0, SAMPLE, late=attach_at > 0)
    elapsed = 0.0
    while True:
        now = attach_at + elapsed
        alive = (born <= now) & (now < freed)
        live = estimate(sites[alive], np.full(alive.sum(), BLOCK), SAMPLE)
        held = int(SAMPLE * (outside(now) + sum(shape.held(now) for shape in shapes)))
        never_freed = first_free[live.sites] > now
        yield elapsed, growth.judge(now, live, born[alive], never_freed, Footprint(held, held))
        if elapsed == windows:
            return
        elapsed = min(windows, elapsed + random.uniform(0.5, 1.5) / looks)


def verdicts(judgement, count):
    known = dict(zip(judgement.live.sites.tolist(), judgement.verdicts, strict=True))
    return [known.get(site, "churn") for site in range(count)]


def outcome(shapes, windows, seed, **options):
    """Each site's last verdict, and whether it was ever called growing."""
    looks = [verdicts(each, len(shapes)) for _, each in watch(shapes, windows, seed, **options)]
    return np.array(looks[-1]), (np.array(looks) == "growing").any(axis=0)
