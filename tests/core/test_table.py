import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace.analysis.events import EVENT, EventKind, Family
from memtrace.analysis.ledger import Ledger
from memtrace.analysis.table import FREED_BLOCKS_KEPT, BlockTable

SITES = 8
ALLOCATE, FREE = EventKind.ALLOCATE, EventKind.FREE


def events(*rows, family=Family.MALLOC):
    """Each row is a kind, an address, a size and a site."""
    return np.array(
        [
            (time, address, size, site, 1, kind, family, 0)
            for time, (kind, address, size, site) in enumerate(rows)
        ],
        EVENT,
    )


def judging(whole=True):
    return BlockTable(whole, lambda site: True)


@pytest.mark.parametrize("judged", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_the_table_agrees_with_a_dict(seed, judged):
    choices = random.Random(seed)
    model, rows, held, at_peak = {}, [], Counter(), Counter()
    for _ in range(20_000):
        address = 4096 * choices.randrange(1, 3000)
        if address in model:
            size, site = model.pop(address)
            rows.append((FREE, address, 0, 1))
            held[site] -= size
        else:
            size, site = model[address] = choices.randrange(4000), choices.randrange(1, SITES)
            rows.append((ALLOCATE, address, size, site))
            held[site] += size
            at_peak = held.copy() if held.total() > at_peak.total() else at_peak
    table = judging() if judged else BlockTable(True, None)
    for batch in np.array_split(events(*rows), 7):
        table.apply(batch, SITES)
    assert table.live_blocks()[["address", "size", "site"]].tolist() == sorted(
        (address, *block) for address, block in model.items()
    )
    totals = table.site_totals(SITES)
    assert totals["live_bytes"].tolist() == [held[site] for site in range(SITES)]
    assert totals["peak_bytes"].tolist() == [at_peak[site] for site in range(SITES)]
    assert (table.peak_bytes, table.faults) == (at_peak.total(), [])


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), max_size=60))
def test_lost_events_never_cause_a_fault(steps):
    live, rows = set(), []
    for block, lost in steps:
        kind = FREE if block in live else ALLOCATE
        live ^= {block}
        rows.append((EventKind.LOSS, 0, 1, 0) if lost else (kind, 64 * block, 16, 1))
    table = judging()
    table.apply(events(*rows), SITES)
    assert all(fault.doubtful for fault in table.faults)
    assert set(table.live_blocks()["address"].tolist()) <= {64 * block for block in live}
    assert table.lost_events == sum(lost for _, lost in steps)


def test_bad_frees_are_told_apart_and_counted():
    table = judging()
    rows = [
        (ALLOCATE, 64, 32, 1),
        (FREE, 80, 0, 2),
        (FREE, 64, 0, 3),
        (FREE, 64, 0, 4),
        (FREE, 64, 0, 4),
    ]
    table.apply(events(*rows), SITES)
    assert [
        (f.kind, f.allocated, f.freed, f.detected, f.offset, f.count) for f in table.faults
    ] == [
        ("invalid-free", 1, 0, 2, 16, 1),
        ("double-free", 1, 3, 4, 0, 2),
    ]


def test_memory_is_bounded_by_the_live_blocks():
    count = 600_000
    batch = np.zeros(count, EVENT)
    batch["kind"], batch["address"], batch["size"] = ALLOCATE, 32 * np.arange(1, count + 1), 8
    table = judging()
    table.apply(batch, SITES)
    assert table.size_in_memory <= 64 * count

    table = judging()
    pairs = np.repeat(batch, 2)
    pairs["kind"][1::2], pairs["time"] = FREE, np.arange(2 * count)
    table.apply(pairs, SITES)
    assert table.size_in_memory <= 100 * FREED_BLOCKS_KEPT
    table.apply(pairs[-2 * FREED_BLOCKS_KEPT + 1 :][:1], SITES)
    assert [fault.kind for fault in table.faults] == ["double-free"]


def test_a_mapping_may_be_unmapped_in_part():
    page, ledger = 4096, Ledger(True, None)
    rows = [
        (ALLOCATE, 10 * page, 5 * page, 1),
        (FREE, 11 * page, 100, 2),
        (ALLOCATE, 14 * page, page, 3),
    ]
    ledger.apply(events(*rows, family=Family.MAPPING), SITES)
    assert ledger.live_blocks()[["address", "size", "site"]].tolist() == [
        (10 * page, page, 1),
        (12 * page, 2 * page, 1),
        (14 * page, page, 3),
    ]
