"""A running process that has the guard in it, as a source: its records are read from outside.

The guard has known every block since the start. Each look at its heap is compared with the one
before, and the difference is given as events, so blocks that live only between looks are not seen.
"""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.events import EVENT, EventKind, Events
from memtrace.capture.guard.damage import find_damage
from memtrace.capture.guard.family import SILENT
from memtrace.capture.guard.heap import LIVE, Blocks, GuardHeap, State
from memtrace.capture.guard.library import SONAME
from memtrace.capture.guard.source import UNCHECKED_WITHOUT_FENCES
from memtrace.capture.image import Image
from memtrace.capture.source import Source, UntraceableError
from memtrace.process import procfs

_LEAST_SECONDS_BETWEEN_LOOKS = 0.25
_REST_PER_SECOND_OF_LOOKING = 10
_NOTE = "the guard's heap was read now and then, so short-lived blocks are not in the totals"


def _state_address(image: Image) -> int:
    for module in image.modules:
        if module.elf.soname == SONAME and (symbol := module.elf.symbol("memtrace_guard_state")):
            return image.memory.word(module.bias + symbol.address) or 0
    return 0


class _Pair:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.next_look = 0.0
        self._heap = GuardHeap(image, 0)
        self._live = np.zeros(0, EVENT)  # in the order of `_serials`
        self._serials = np.zeros(0, np.uint64)
        self._faults_told: dict[int, int] = {}
        self._damage_told: set[tuple[str, int | None, int]] = set()

    def state(self) -> State | None:
        """After exec, the guard is not there at once."""
        if not self._heap.state():
            self.image.refresh_modules()
            self._heap = GuardHeap(self.image, _state_address(self.image))
        return self._heap.state()

    def look(self) -> Events:
        began = time.monotonic()
        if not (state := self.state()):
            return np.zeros(0, EVENT)
        self._take_faults(state)
        self._heap.mark_ranges(state)
        spans = list(map(self._heap.blocks, self._heap.spans(state.spans, state.huge_spans)))
        if any(span.changing for span in spans):
            self.image.heap_ranges = []  # a block that realloc is moving is in no record
        live, serials = self._live_blocks(state, spans)
        if not self._heap.state():  # it ended meanwhile
            return np.zeros(0, EVENT)
        freed = self._live[~np.isin(self._serials, serials, assume_unique=True)]
        freed["kind"], freed["stack"] = EventKind.FREE, 0
        events = np.concatenate([freed, live[~np.isin(serials, self._serials, assume_unique=True)]])
        events["time"] = time.monotonic_ns()
        self._live, self._serials = live, serials
        rest = (time.monotonic() - began) * _REST_PER_SECOND_OF_LOOKING
        self.next_look = time.monotonic() + max(rest, _LEAST_SECONDS_BETWEEN_LOOKS)
        return events

    def check_redzones(self) -> None:
        state = self.state()
        for fault in find_damage(self._heap, state) if state else ():
            if (key := (fault.kind, fault.address, fault.allocated)) not in self._damage_told:
                self._damage_told.add(key)
                self.image.faults.append(fault)

    def _live_blocks(self, state: State, spans: list[Blocks]) -> tuple[Events, NDArray[np.uint64]]:
        if not spans:
            return np.zeros(0, EVENT), np.zeros(0, np.uint64)
        _, records, starts, sizes = map(np.concatenate, list(zip(*spans, strict=True))[:4])
        events = np.zeros(len(records), EVENT)
        events["kind"], events["address"], events["size"] = EventKind.ALLOCATE, starts, sizes
        events["thread"], events["stack"] = records["thread"], records["allocated"]
        is_live = records["state"] == LIVE
        serials, first = np.unique(records["serial"][is_live], return_index=True)
        events = events[is_live][first]
        stacks, places = np.unique(events["stack"], return_inverse=True)
        sites = [self._heap.site(state, stack) for stack in stacks.tolist()]
        events["stack"] = np.array(sites, np.uint64)[places]
        return events, serials

    def _take_faults(self, state: State) -> None:
        for index, kept in enumerate(self._heap.faults(state)):
            if (count := kept.occurrences - self._faults_told.get(index, 0)) > 0:
                self._faults_told[index] = kept.occurrences
                fault = kept._replace(occurrences=count).as_fault(partial(self._heap.site, state))
                self.image.faults.append(fault)


class PairedSource(Source):
    name = "guard"
    unchecked = UNCHECKED_WITHOUT_FENCES
    judges_frees = False
    takes_earlier_blocks = True

    def __init__(self) -> None:
        self._pairs: dict[int, _Pair] = {}

    def begin(self, image: Image) -> None:
        pair = _Pair(image)
        state = pair.state()
        if image.origin == "attach" and not state:
            raise UntraceableError("its guard is from another version of memtrace; restart it")
        if state and state.fence:
            self.unchecked = ()
        self._pairs[image.pid] = pair
        if image.origin == "attach":
            image.notes.append(_NOTE)
            pair.check_redzones()

    def drain(self) -> Iterator[tuple[Image, Events]]:
        for pid, pair in self._pairs.items():
            # A stop is for a scan, a fork or an exit, each of which needs the table as it is now.
            stopped = procfs.status(procfs.live_thread(pid) or pid).get("State", "").startswith("t")
            if (stopped or time.monotonic() >= pair.next_look) and len(events := pair.look()):
                yield pair.image, events

    def end(self, image: Image, running: bool) -> None:
        pair = self._pairs.pop(image.pid)
        pair.check_redzones()
        if running and not pair.state():
            image.gaps.append(SILENT)
