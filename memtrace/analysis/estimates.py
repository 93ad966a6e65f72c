"""Totals estimated from blocks that were sampled by bytes (Horvitz and Thompson's method)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_Z_95 = 1.96


def blocks_represented(sizes: NDArray[np.generic], sample_bytes: int) -> Floats:
    """How many blocks each sample stands for: one over its chance of being sampled."""
    return -1 / np.expm1(np.maximum(sizes.astype(np.float64), 1) / -sample_bytes)


@dataclass
class Estimates:
    """One entry for each site that has a sample, in order of site number."""

    sites: Integers
    samples: Integers
    count: Floats
    bytes: Floats
    variance: Floats  # of `bytes`
    # For each sample: its site's place in the arrays above, and the bytes that it stands for.
    places: Integers
    weights: Floats


def estimate(
    sites: NDArray[np.generic], sizes: NDArray[np.generic], sample_bytes: int
) -> Estimates:
    counts = blocks_represented(sizes, sample_bytes)
    weights = counts * sizes.astype(np.float64)
    distinct, places = np.unique(sites.astype(np.int64), return_inverse=True)

    def total(values: Floats) -> Floats:
        return np.bincount(places, values).astype(np.float64)

    variance = total(weights**2 * (1 - 1 / counts))
    samples = np.bincount(places)
    return Estimates(distinct, samples, total(counts), total(weights), variance, places, weights)


def error_bytes(estimated: float, variance: float, sample_bytes: int) -> int:
    """Half the width of an interval that holds the true total at least 95 times in 100.

    Too few samples also understate the variance, so 1.96 standard errors would miss too often.
    This is the longer arm of the score interval, which takes the variance at the bound itself.
    """
    variance_per_byte = variance / estimated if estimated else sample_bytes
    skew = _Z_95**2 * variance_per_byte / 2
    return round(skew + math.sqrt(_Z_95**2 * variance + skew**2))
