import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from memtrace.analysis.graph import candidates, zones_of
from memtrace.analysis.reachability import Reachability, as_ranges, merged, pointer_graph
from memtrace.analysis.table import BLOCK

COUNT, WORDS, BASE = 40, 3, 0x10000
SPACING = 8 * (WORDS + 1)  # a dead word follows each block
block_numbers = st.integers(0, COUNT - 1)
pointers = st.none() | st.tuples(
    block_numbers, st.integers(0, 8 * WORDS - 1), st.integers(0, 2**17 - 1)
)


def word(pointer):
    return pointer[2] << 47 | BASE + SPACING * pointer[0] + pointer[1] if pointer else 0


def reached_from(starts, edges):
    seen, queue = set(starts), list(starts)
    while queue:
        fresh = edges[queue.pop()] - seen
        seen |= fresh
        queue += fresh
    return seen


@given(
    st.dictionaries(st.integers(0, COUNT * (WORDS + 1) - 1), pointers, max_size=70),
    st.lists(pointers, max_size=3),
)
def test_verdicts_agree_with_a_plain_search(heap, roots):
    blocks = np.zeros(COUNT, BLOCK)
    blocks["address"], blocks["size"] = BASE + SPACING * np.arange(COUNT), 8 * WORDS
    memory = [heap.get(index) for index in range(COUNT * (WORDS + 1))] + roots
    graph = pointer_graph(blocks, as_ranges([(BASE, BASE + COUNT * SPACING)]))
    words = np.array([word(each) for each in memory], np.uint64)
    graph.link(candidates(BASE, words, zones_of([(1, 1 << 40)])))
    reach = Reachability(blocks, *graph.mark())

    edges = [{each[0] for each in memory[n * (WORDS + 1) :][:WORDS] if each} for n in range(COUNT)]
    lost = set(range(COUNT)) - reached_from({root[0] for root in roots if root}, edges)
    assert set(np.flatnonzero(reach.lost).tolist()) == lost
    for block in lost:
        leader = reach.leaders[block]
        assert reach.leaders[leader] == leader and block in reached_from({leader}, edges)
        if not any(block in edges[other] for other in lost - {block}):
            assert leader == block


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 10))))
def test_merged_ranges_cover_the_same_addresses(ranges):
    result = merged(as_ranges((start, start + size) for start, size in ranges))
    assert {a for start, end in result.tolist() for a in range(start, end)} == {
        a for start, size in ranges for a in range(start, start + size)
    }
    assert (np.diff(result.ravel().astype(int)) > 0).all()
