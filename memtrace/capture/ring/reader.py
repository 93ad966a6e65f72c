"""Turns a ring into batches of events in causal order, and the notes between them."""

import time
from array import array
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from memtrace.analysis.events import EVENT, EventKind, Events
from memtrace.capture.ring import layout, merge
from memtrace.capture.ring.layout import Ring

BATCH_EVENTS = 1 << 15

MOST_STACKS = 1 << 25

# Takes the return addresses, whether the stack was cut, and the writer's tag. Returns the site.
DefineSite = Callable[[tuple[int, ...], bool, int | None], int]


class Note(NamedTuple):
    """EventKind.LIBRARIES, or a kind from NOTE_OWN on."""

    kind: int
    first: int
    second: int
    payload: bytes
    thread: int
    time: int


class RingReader:
    def __init__(self, ring: Ring, define_site: DefineSite) -> None:
        self.ring = ring
        self.damaged = False  # the target wrote over the ring; nothing more is read from it
        self._define_site = define_site
        self._merger = merge.Merger(ring.words, ring.longest_lane)
        self._unknown_site = define_site((), True, None)
        self._sites = array("Q", [self._unknown_site])
        self._batch = np.empty(BATCH_EVENTS, EVENT)
        self._losses_told = self._last_look = 0

    def site(self, stack_number: int) -> int:
        known = stack_number < len(self._sites)
        return self._sites[stack_number] if known else self._unknown_site

    def read(self) -> Iterator[Events | Note]:
        """Yields all that was written before the call. A batch is valid until the next item.

        A writer that waits for its note to be read goes on when the item after it is asked for.
        """
        if self.damaged:
            return
        self.ring.beat()
        dropped = self._dropped()
        # The writer tells the time only now and then. What is new came after the last look.
        self._merger.time = max(self._merger.time, self._last_look)
        self._last_look = time.monotonic_ns()
        words = self.ring.words
        whole = words[layout.MAGIC_WORD] == layout.MAGIC and not words[layout.CLOSED_WORD]
        if whole and self._merger.look() and (yield from self._merge()):
            if dropped > self._losses_told:
                yield self._loss(dropped)
            return
        self.damaged = True
        self.ring.close()
        yield self._loss(self._losses_told + 1)

    def _merge(self) -> Generator[Events | Note, None, bool]:
        merger, words = self._merger, self._batch.view("u8")
        while True:
            outcome = merger.merge(words, self._sites)
            note = self._note() if outcome == merge.NOTE else None
            if note and note.kind == layout.NOTE_STACK and self._define(note):
                continue
            if not note:
                merger.release()
            if count := merger.count:
                merger.count = 0
                yield self._batch[:count]
            if not note:
                if outcome == merge.FULL:
                    continue
                return outcome == merge.DONE
            if note.kind == EventKind.LOSS:
                yield self._loss(self._dropped())
            elif note.kind == EventKind.LIBRARIES or note.kind >= layout.NOTE_OWN:
                yield note
                merger.release()
            else:
                return False

    def _note(self) -> Note:
        words = memoryview(self._merger.note)
        _, first, size, second, rest = words[:5]
        payload = words[5 : 6 + size // 8].tobytes()[:size]
        return Note(rest >> 32 & 255, first, second, payload, rest & 0xFFFFFFFF, self._merger.time)

    def _define(self, note: Note) -> bool:
        if note.second >= MOST_STACKS or len(note.payload) % 8:
            return False
        if (missing := note.second + 1 - len(self._sites)) > 0:
            self._sites = self._sites + array("Q", [self._unknown_site]) * (missing + note.second)
        addresses = tuple(memoryview(note.payload).cast("Q"))
        self._sites[note.second] = self._define_site(
            addresses, bool(note.first & 1), note.first >> 1
        )
        return True

    def _dropped(self) -> int:
        end = layout.HEAD_WORD + layout.LANES * layout.LANE_WORDS
        return min(sum(self.ring.words[layout.DROPPED_WORD : end : layout.LANE_WORDS]), 1 << 48)

    def _loss(self, dropped: int) -> Events:
        """Several lanes announce one loss, so `size` may be 0."""
        event = np.zeros(1, EVENT)
        event["kind"], event["size"] = EventKind.LOSS, max(dropped - self._losses_told, 0)
        event["time"] = self._merger.time or time.monotonic_ns()
        self._losses_told = max(dropped, self._losses_told)
        return event
