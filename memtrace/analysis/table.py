"""The allocation table: an open-addressing hash of blocks, with totals per site.

Cython compiles this module with the types in table.pxd. It does not run uncompiled.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.events import EventKind, Family
from memtrace.analysis.faults import NO_SITE, Fault

# `time` is that of the allocation while a block lives, and that of the free afterwards.
BLOCK = np.dtype(
    [("address", "u8"), ("size", "u8"), ("time", "u8"), ("site", "u4"), ("freed_by", "u4")]
)
_TOTAL_NAMES = ["live_bytes", "live_count", "allocations", "allocated_bytes", "peak_bytes"]
SITE_TOTALS = np.dtype([(name, "i8") for name in [*_TOTAL_NAMES, "peak_number"]])

FREED_BLOCKS_KEPT = 65536  # a second free of an older block reads as an invalid free
_FIRST_CAPACITY = 1024
_LOAD_AFTER_REBUILD, _LOAD_LIMIT = 0.55, 0.8
_MOST_SLOTS_TO_SEARCH_ON_DOUBT = 1 << 20

_FETCHED_TOGETHER = 128
_LIVE = 0xFFFFFFFF
_NO_SITE = NO_SITE
_SPREAD = 0x9E3779B97F4A7C15
_ALLOCATE, _FREE, _LOSS = EventKind.ALLOCATE, EventKind.FREE, EventKind.LOSS
_RESIZE_BEGIN, _RESIZE_END = EventKind.RESIZE_BEGIN, EventKind.RESIZE_END
_RESIZE_FAILED = EventKind.RESIZE_FAILED
_FIRST_OTHER_FAMILY = Family.DESCRIPTOR

Struct = Any  # a C struct, or an array of them


class BlockTable:
    def __init__(self, whole: bool, is_judged: Callable[[int], bool] | None) -> None:
        """`whole`: every block's allocation is seen, so an unknown pointer is no block.

        `is_judged` tells the sites whose bad frees are faults. With None, no site's are.
        """
        self.whole = whole
        self._is_judged = is_judged
        self.allocations = self.frees = self.live_bytes = self.live_count = 0
        self.peak_bytes = self.lost_events = self.resizes_in_flight = 0
        self.faults: list[Fault] = []
        self._peak_number = 0
        self._strays: dict[int, Fault] = {}
        self._double_frees: dict[tuple[int, int, int], Fault] = {}
        self._site_array = np.zeros(1, SITE_TOTALS)
        self._sites: Struct = self._site_array
        self._use_slots(np.zeros(_FIRST_CAPACITY, BLOCK))

    def apply(self, events: Struct, site_count: int) -> bool:
        """Take a batch of events in causal order, whose sites are all below `site_count`.

        Returns whether it also held events that are not the heap's.
        """
        others = False
        if site_count > self._site_array.size:
            grown = np.zeros(2 * site_count, SITE_TOTALS)
            grown[: len(self._site_array)] = self._site_array
            self._sites = self._site_array = grown
        for index in range(len(events)):
            if index % _FETCHED_TOGETHER == 0:
                self._fetch(events, index)
            event = events[index]
            if event.family >= _FIRST_OTHER_FAMILY:
                others = True
                continue
            if event.stack >= site_count:
                event.stack = _NO_SITE
            if event.kind == _LOSS:
                self.lost_events += event.size
                self.forget()
            elif event.kind == _RESIZE_END or event.kind == _RESIZE_FAILED:
                self.resizes_in_flight = max(0, self.resizes_in_flight - 1)
            if event.address == 0:
                continue
            if event.kind == _ALLOCATE or event.kind == _RESIZE_END:
                self._allocate(event)
            elif event.kind == _FREE or event.kind == _RESIZE_BEGIN:
                self._free(event)
            elif event.kind == _RESIZE_FAILED:
                self._revive(event.address)
            if self._used > self._most_used:
                self._rebuild()
        return others

    def forget(self) -> None:
        """Turn every block into one from before: after a loss, none can be judged."""
        self._site_array["peak_bytes"] = self.site_totals(len(self._site_array))["peak_bytes"]
        self._site_array["peak_number"] = self._peak_number
        self._site_array["live_bytes"] = self._site_array["live_count"] = 0
        self._use_slots(np.zeros(_FIRST_CAPACITY, BLOCK))
        self.live_bytes = self.live_count = self.resizes_in_flight = 0
        self.whole = False

    def copy_for_child(self) -> "BlockTable":
        """The same blocks, with the counts of calls back at zero."""
        child = BlockTable(self.whole, self._is_judged)
        self._copy_to(child)
        return child

    def live_blocks(self) -> NDArray[np.void]:
        """In address order."""
        # Sorting bare addresses and looking each up again is far quicker than sorting the rows.
        address_array = np.empty(self._used + 1, np.uint64)
        addresses: Struct = address_array
        count = 0
        for slot in range(self._capacity):
            addresses[count] = self._slots[slot].address
            count += self._slots[slot].freed_by == _LIVE
        address_array[:count].sort()
        block_array = np.empty(count, BLOCK)
        blocks: Struct = block_array
        for first in range(0, count, _FETCHED_TOGETHER):
            end = min(first + _FETCHED_TOGETHER, count)
            for index in range(first, end):  # without branches, as in _fetch
                blocks[index] = self._slots[self._home(addresses[index])]
            for index in range(first, end):
                if blocks[index].address != addresses[index]:
                    blocks[index] = self._slots[self._find(addresses[index])]
        return block_array

    def freed_blocks(self) -> NDArray[np.void]:
        slots = self._slot_array[: self._capacity if self._used - self.live_count else 0]
        return slots.compress((slots["freed_by"] != _LIVE) & (slots["size"] != 0))

    def site_totals(self, site_count: int) -> NDArray[np.void]:
        totals = np.zeros(site_count, SITE_TOTALS)
        known = min(site_count, len(self._site_array))
        totals[:known] = self._site_array[:known]
        unchanged = totals["peak_number"] != self._peak_number
        totals["peak_bytes"][unchanged] = totals["live_bytes"][unchanged]
        return totals

    def live_bytes_by_site(self) -> NDArray[np.int64]:
        """A view, which may be longer or shorter than the list of sites."""
        return self._site_array["live_bytes"]

    @property
    def size_in_memory(self) -> int:
        return self._slot_array.nbytes + self._site_array.nbytes

    def doubt_last_unknown_free(self) -> None:
        """After a crash: the allocator may have aborted on a pointer that we let pass."""
        stray = self._strays.get(self._last_unknown.stack)
        if stray and stray.doubtful and stray.address != self._last_unknown.address:
            self._add_stray(self._last_unknown, self._block_around(self._last_unknown.address))

    def _copy_to(self, child: "BlockTable") -> None:
        child._use_slots(self._slot_array.copy())
        child._used = self._used
        child._sites = child._site_array = self._site_array.copy()
        for name in ("allocations", "allocated_bytes", "peak_bytes", "peak_number"):
            child._site_array[name] = 0
        child.live_bytes, child.live_count = self.live_bytes, self.live_count
        child.peak_bytes, child._peak_number = self.live_bytes, 1

    def _home(self, address: int) -> int:
        return (address * _SPREAD >> 32) * self._capacity >> 32

    def _fetch(self, events: Struct, first: int) -> None:
        """Reads the next events' slots in a loop without branches, so the cache misses overlap."""
        seen = 0
        for index in range(first, min(first + _FETCHED_TOGETHER, len(events))):
            home = self._home(events[index].address)
            seen |= self._slots[home].address | self._slots[min(home + 2, self._capacity - 1)].size
        self._fetched = seen

    def _find(self, address: int) -> int:
        """The address's slot, or the empty one where it would go."""
        index = self._home(address)
        while self._slots[index].address != address and self._slots[index].address != 0:
            index = index + 1 if index + 1 < self._capacity else 0
        return index

    def _count(self, site: int, size: int, blocks: int) -> None:
        # A site's bytes at the peak are saved only when they first change after it.
        if self._sites[site].peak_number != self._peak_number:
            self._sites[site].peak_number = self._peak_number
            self._sites[site].peak_bytes = self._sites[site].live_bytes
        self._sites[site].live_bytes += size * blocks
        self._sites[site].live_count += blocks
        self.live_bytes += size * blocks
        self.live_count += blocks
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            self._peak_number += 1

    def _allocate(self, event: Struct) -> None:
        index = self._find(event.address)
        if self._slots[index].address == 0:
            self._used += 1
        elif self._slots[index].freed_by == _LIVE:  # a pool was reset, or a mapping replaced
            self._count(self._slots[index].site, self._slots[index].size, -1)
        self._slots[index].address = event.address
        self._slots[index].size = event.size
        self._slots[index].time = event.time
        self._slots[index].site = event.stack
        self._slots[index].freed_by = _LIVE
        self.allocations += 1
        self._sites[event.stack].allocations += 1
        self._sites[event.stack].allocated_bytes += event.size
        self._count(event.stack, event.size, 1)

    def _free(self, event: Struct) -> None:
        index = self._find(event.address)
        self.resizes_in_flight += event.kind == _RESIZE_BEGIN
        if self._slots[index].freed_by == _LIVE:
            self.frees += 1
            self._count(self._slots[index].site, self._slots[index].size, -1)
            self._slots[index].freed_by = event.stack
            self._slots[index].time = event.time
            if self._is_judged is None and event.kind == _FREE:
                self._remove(index)
        elif self._is_judged is not None and self._is_judged(event.stack):
            self._judge(event, index)

    def _revive(self, address: int) -> None:
        index = self._find(address)
        if self._slots[index].address == 0 or self._slots[index].freed_by == _LIVE:
            return
        self.frees -= 1
        if self._slots[index].site == _NO_SITE and self._slots[index].size == 0:
            self._remove(index)  # it was a block from before
        else:
            self._slots[index].freed_by = _LIVE
            self._count(self._slots[index].site, self._slots[index].size, 1)

    def _remove(self, hole: int) -> None:
        """Close the gap by moving later slots back, so that no search ends early."""
        index = hole
        while True:
            index = index + 1 if index + 1 < self._capacity else 0
            if self._slots[index].address == 0:
                break
            home = self._home(self._slots[index].address)
            wrapped = index < hole
            if (index < home <= hole) if wrapped else (home <= hole or home > index):
                self._slots[hole] = self._slots[index]
                hole = index
        self._slots[hole].address = self._slots[hole].size = 0
        self._slots[hole].site = self._slots[hole].freed_by = 0
        self._used -= 1

    def _judge(self, event: Struct, index: int) -> None:
        """A free of something that is no live block."""
        if self._slots[index].address != 0:
            self._add_double_free(event, index)
            return
        if not self.whole:
            self.frees += 1
            self._last_unknown = event
            self._slots[index].address = event.address
            self._slots[index].time = event.time
            self._slots[index].freed_by = event.stack
            self._used += 1
        # Searching for the block around the pointer is slow, so it is done once for each site.
        stray = self._strays.get(event.stack)
        if stray is None:
            search = self.whole or self._capacity <= _MOST_SLOTS_TO_SEARCH_ON_DOUBT
            self._add_stray(event, self._block_around(event.address) if search else -1)
        elif self.whole:
            stray.count += 1

    def _add_stray(self, event: Struct, around: int) -> None:
        fault = self._fault("invalid-free", event, around)
        fault.doubtful = not self.whole and around < 0
        self._strays[event.stack] = fault

    def _add_double_free(self, event: Struct, index: int) -> None:
        key = (event.stack, self._slots[index].freed_by, self._slots[index].site)
        if key in self._double_frees:
            self._double_frees[key].count += 1
            return
        # The address may by now lie inside a newer block, which is then the better story.
        around = self._block_around(event.address)
        if around >= 0:
            self._double_frees[key] = self._fault("invalid-free", event, around)
        else:
            self._double_frees[key] = self._fault("double-free", event, index)
            self._double_frees[key].freed = self._slots[index].freed_by

    def _fault(self, kind: Any, event: Struct, index: int) -> Fault:
        fault = Fault(kind=kind, detected=event.stack, address=event.address)
        fault.thread, fault.time = event.thread, event.time
        if index >= 0 and (self._slots[index].site != _NO_SITE or self._slots[index].size):
            fault.allocated, fault.block_size = self._slots[index].site, self._slots[index].size
            fault.offset = event.address - self._slots[index].address
        self.faults.append(fault)
        return fault

    def _block_around(self, address: int) -> int:
        for index in range(self._capacity):
            if (
                self._slots[index].freed_by == _LIVE
                and self._slots[index].address < address
                and address - self._slots[index].address < self._slots[index].size
            ):
                return index
        return -1

    def _rebuild(self) -> None:
        """Size the table for the live blocks and the most recently freed."""
        slots, oldest = self._slot_array, 0
        kept = self._used
        if self._used - self.live_count > FREED_BLOCKS_KEPT:
            times = slots["time"][(slots["freed_by"] != _LIVE) & (slots["address"] != 0)]
            oldest = int(np.partition(times, -FREED_BLOCKS_KEPT)[-FREED_BLOCKS_KEPT])
            kept = self.live_count + int(np.count_nonzero(times >= oldest))
        old = self._slots
        self._use_slots(np.zeros(int(kept / _LOAD_AFTER_REBUILD) + _FIRST_CAPACITY, BLOCK))
        for index in range(len(old)):
            if old[index].address and (old[index].freed_by == _LIVE or old[index].time >= oldest):
                self._slots[self._find(old[index].address)] = old[index]
                self._used += 1

    def _use_slots(self, slots: NDArray[np.void]) -> None:
        self._slot_array = slots
        self._slots: Struct = slots
        self._capacity, self._used = len(slots), 0
        self._most_used = int(len(slots) * _LOAD_LIMIT)
