"""The recorder's writer against the reader, and the reader against a hostile ring."""

import ctypes
import os
import random

import numpy as np
import pytest
from harness import ROOT, build_text

from memtrace.analysis.events import EVENT, EventKind
from memtrace.capture.ring import layout
from memtrace.capture.ring.reader import Note, RingReader

LONGEST = layout.LONGEST_LANES[0]
WRITER = """
    #include "guard/recorder/writer.h"
    static struct writer writer;
    void open_ring(struct ring *ring, u64 longest, bool ticks_agree) {
        writer = (struct writer){0};
        writer_open(&writer, ring, (struct writer_options){longest, 0, false, ticks_agree});
    }
    void write_to(u32 index, u8 kind, u64 address, u64 second, const char *payload, u64 bytes) {
        lane_claim(&writer.lanes[index], 1);
        struct lane *lane = lane_enlist(&writer, index);
        if (payload)
            writer_note(&writer, lane, kind, address, second, payload, bytes);
        else
            writer_event(&writer, lane, kind, 0, address, 8, second);
        lane_release(lane);
    }
"""


class Pair:
    def __init__(self, ticks_agree=False):
        descriptor = os.memfd_create("ring", os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, layout.ring_bytes(LONGEST))
        self.ring = layout.Ring(descriptor)
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, 0)
        os.close(descriptor)
        self.words = np.asarray(self.ring.words)
        self.library = ctypes.CDLL(build_text(WRITER, "-shared", "-fPIC", f"-I{ROOT}"))
        self.library.open_ring(self.words.ctypes, LONGEST, ticks_agree)
        self.reader = RingReader(self.ring, lambda addresses, _cut, _tag: len(addresses))

    def write(self, lane, address, kind=EventKind.ALLOCATE, second=0, payload=None):
        self.library.write_to(lane, kind, address, second, payload, len(payload or b""))

    def read(self):
        items = [item if isinstance(item, Note) else item.copy() for item in self.reader.read()]
        batches = [item for item in items if not isinstance(item, Note)]
        notes = [item for item in items if isinstance(item, Note)]
        return np.concatenate([np.zeros(0, EVENT), *batches]), notes


@pytest.mark.parametrize("ticks_agree", {False, layout.ticks_agree()})
def test_lanes_are_merged_in_the_order_of_writing(ticks_agree):
    pair, chance = Pair(ticks_agree), random.Random(1)
    for start in range(1, 20000, 200):
        payload = chance.randbytes(chance.randrange(1, layout.NOTE_MAX_BYTES))
        pair.write(chance.choice([0, 9]), 7, layout.NOTE_OWN, 9, payload)
        for address in range(start, start + 200):
            pair.write(chance.choice([0, 0, 1, 5, 63]), address)
        events, notes = pair.read()
        assert events["address"].tolist() == list(range(start, start + 200))
        assert (np.diff(events["time"].astype(np.int64)) > 0).all()
        assert [note[:4] for note in notes] == [(layout.NOTE_OWN, 7, 9, payload)]


def test_a_stack_is_defined_before_its_use_in_another_lane():
    pair = Pair()
    pair.write(3, 0, layout.NOTE_STACK, 1000, bytes(24))
    pair.write(0, 16, second=1000)
    assert pair.read()[0]["stack"].tolist() == [3]


def test_a_loss_in_one_lane_comes_before_later_events_in_any():
    pair = Pair()
    for _ in range(1000):
        pair.write(63, 16)
    pair.write(0, 32)
    events, _ = pair.read()
    assert events[["kind", "address"]][-2:].tolist() == [(EventKind.LOSS, 0), (1, 32)]
    assert len(events) - 2 + events["size"][-2] == 1000


def test_a_last_loss_is_told_though_nothing_follows():
    pair = Pair()
    for _ in range(1000):
        pair.write(63, 16)
    events, _ = pair.read()
    assert (events["kind"][-1], len(events) - 1 + events["size"][-1]) == (EventKind.LOSS, 1000)


@pytest.mark.parametrize("seed", range(4))
def test_an_overwritten_ring_gives_true_events_or_a_loss(seed):
    chance = random.Random(seed)
    for _ in range(100):
        pair = Pair()
        for address in range(1, 41):
            pair.write(address % 2, address)
            pair.write(0, 0, layout.NOTE_STACK, address, bytes(48))
        header = [0, 2, *range(layout.HEAD_WORD, layout.HEAD_WORD + 32)]
        slots = range(layout.HEADER_BYTES // 8, layout.HEADER_BYTES // 8 + 900)
        for _ in range(chance.randrange(1, 4)):
            place = chance.choice(chance.choice([header, slots]))
            pair.words[place] = chance.getrandbits(chance.choice([1, 8, 32, 64]))
        pair.write(0, 41)
        pair.write(1, 42)
        events, _ = pair.read()
        addresses = events["address"][events["kind"] != EventKind.LOSS].tolist()
        assert set(addresses) <= set(range(1, 43))
        assert addresses == list(range(1, 43)) or EventKind.LOSS in events["kind"]
