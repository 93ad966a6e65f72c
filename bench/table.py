"""The allocation table alone, fed with made-up events."""

import time
from collections.abc import Iterator

import numpy as np

from bench.timing import Row, figure, medians, workload
from memtrace.analysis.events import EVENT, EventKind, Events
from memtrace.analysis.table import BlockTable
from tests import harness

BATCH = 1 << 16
SITES = 8
MANY_BLOCKS = 10_000_000


def events(slots: np.ndarray, *kinds: EventKind) -> Events:
    """For each slot of the heap in turn, one event of each kind."""
    batch = np.zeros((len(slots), len(kinds)), EVENT)
    batch["address"] = 0x5500_0000_0000 + 48 * slots[:, np.newaxis]
    batch["stack"] = 1 + slots[:, np.newaxis] % (SITES - 1)
    batch["kind"], batch["size"] = kinds, 32
    batch["time"] = time.monotonic_ns() + np.arange(batch.size).reshape(batch.shape)
    return batch.ravel()


def filled(blocks: int) -> BlockTable:
    table = BlockTable(True, lambda site: True)
    for start in range(0, blocks, BATCH):
        table.apply(events(np.arange(start, min(start + BATCH, blocks)), EventKind.ALLOCATE), SITES)
    return table


def nanoseconds_per_event(table: BlockTable) -> float:
    """Replaces blocks all over the heap."""
    random, spent, count = np.random.default_rng(), 0, 0
    for _ in range(50):
        slots = random.integers(table.live_count, size=BATCH // 2)
        batch = events(slots, EventKind.FREE, EventKind.ALLOCATE)
        started = time.process_time_ns()
        table.apply(batch, SITES)
        spent, count = spent + time.process_time_ns() - started, count + len(batch)
    assert not table.faults
    return spent / count


def steady_growth() -> float:
    """The table's size in the second half of a run that never reuses an address, over the first."""
    table, sizes = filled(0), []
    for start in range(0, 200 * BATCH, BATCH):
        slots = np.arange(start, start + BATCH)
        table.apply(events(slots, EventKind.ALLOCATE, EventKind.FREE), SITES)
        sizes.append(table.size_in_memory)
    return max(sizes[100:]) / max(sizes[:100])


def measure() -> Iterator[Row]:
    small, large = filled(1024), filled(MANY_BLOCKS)
    chase = workload("chase.c"), large.size_in_memory >> 20
    cost = medians(
        {
            "small": lambda: nanoseconds_per_event(small),
            "large": lambda: nanoseconds_per_event(large),
            "miss": lambda: figure(harness.execute(*chase).stdout, "ns/miss"),
        }
    )
    yield Row("churn", 1000 / cost["small"], "M events/s", at_least=40)
    extra, miss = cost["large"] - cost["small"], ("a cache miss", cost["miss"])
    yield Row("extra for an event, with 10 million blocks", extra, "ns", miss, at_most=1)
    yield Row(
        "size, with 10 million blocks",
        large.size_in_memory / MANY_BLOCKS,
        "bytes/block",
        at_most=64,
    )
    yield Row("growth in a steady run", 100 * (steady_growth() - 1), "%", at_most=1)
