"""Restates mmap's events as a heap's: a mapping may be unmapped, or replaced, in part."""

from bisect import bisect_left

import numpy as np

from memtrace.analysis.events import EVENT, EventKind, Events

_PAGE = 4096


class Regions:
    def __init__(self) -> None:
        self._regions: list[tuple[int, int, int]] = []  # start, end and site; sorted and apart
        self._resizing: dict[int, list[tuple[int, int, int]]] = {}  # what each thread's mremap took

    def apply(self, events: Events) -> Events:
        restated = []
        for time, start, size, site, thread, kind, family, _ in events.tolist():
            added = []
            if kind in (EventKind.ALLOCATE, EventKind.RESIZE_END) and start:
                added = [(start, start + size, site)]
            elif kind == EventKind.RESIZE_FAILED:
                added, size = self._resizing.pop(thread, []), 0
            elif kind == EventKind.RESIZE_BEGIN:  # its size is the new one
                size = next((b - start for a, b, _ in self._regions if a <= start < b), 0)
            end = -(-(start + size) // _PAGE) * _PAGE
            removed = self._overlapping(start, end) if size else []
            if kind == EventKind.RESIZE_BEGIN:
                self._resizing[thread] = [(max(a, start), b, s) for a, b, s in removed]
            for first, last, origin in removed:
                self._regions.remove((first, last, origin))
                restated.append((time, first, 0, site, thread, EventKind.FREE, family, 0))
                added += [(first, start, origin)] * (first < start)
                added += [(end, last, origin)] * (end < last)
            for first, last, origin in added:
                self._regions.insert(bisect_left(self._regions, (first,)), (first, last, origin))
                restated.append(
                    (time, first, last - first, origin, thread, EventKind.ALLOCATE, family, 0)
                )
        return np.array(restated, EVENT)

    def _overlapping(self, start: int, end: int) -> list[tuple[int, int, int]]:
        first = max(0, bisect_left(self._regions, (start,)) - 1)
        nearby = self._regions[first : bisect_left(self._regions, (end,))]
        return [region for region in nearby if region[1] > start]
