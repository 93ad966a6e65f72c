"""Merges the ring's lanes by stamp. Compiled with the types in merge.pxd.

The target can write anything anywhere in the ring at any time. So each word is read once and the
copy is checked, and no value from the ring becomes an index unless it is masked or compared first.
"""

from array import array
from typing import Any

from memtrace.capture.ring import layout

DONE, FULL, NOTE, DAMAGED = range(4)


class Merger:
    def __init__(self, ring: memoryview, longest_lane: int) -> None:
        slots = layout.lane_slots(longest_lane)
        first = layout.HEADER_BYTES // 8
        self.ring: Any = ring
        self.starts: Any = array("Q", [first + 5 * sum(slots[:n]) for n in range(len(slots))])
        self.masks: Any = array("Q", [count - 1 for count in slots])
        self.heads: Any = array("Q", [0] * len(slots))
        self.tails: Any = array("Q", self.heads)
        self.due: Any = array("Q", self.heads)  # slots that must be below the watermark
        self.active: Any = array("Q", self.heads)
        self.note: Any = array("Q", [0] * (5 + layout.NOTE_MAX_BYTES // 8))
        self.active_count = 0
        self.watermark = 0
        self.time = 0
        self.count = 0

    def look(self) -> bool:
        """Fixes what to merge next, and returns whether the heads make sense.

        Whatever caused an event was published before that event was stamped. So once a stamp has
        been seen, a later look at the heads covers the causes of all events up to that stamp.
        """
        if not self.read_heads():
            return False
        for index in range(self.active_count):
            lane = self.active[index]
            last = self.starts[lane] + 5 * ((self.heads[lane] - 1) & self.masks[lane])
            self.watermark = max(self.watermark, self.ring[last])
            self.due[lane] = self.heads[lane]
        return self.read_heads()

    def read_heads(self) -> bool:
        self.active_count = 0
        for lane in range(64):
            head = self.ring[16 + 16 * lane]
            if head < self.heads[lane] or head - self.tails[lane] > self.masks[lane] + 1:
                return False
            self.heads[lane] = head
            if head != self.tails[lane]:
                self.active[self.active_count] = lane
                self.active_count += 1
        return True

    def release(self) -> None:
        """Gives the merged slots back to the writer."""
        for lane in range(64):
            self.ring[24 + 16 * lane] = self.tails[lane]

    def merge(self, events: Any, sites: Any) -> int:
        """Appends to `events` (as words) from `count` on, with stack numbers turned into sites."""
        while True:
            earliest = -1
            first = second = self.watermark
            for index in range(self.active_count):
                lane = self.active[index]
                if self.tails[lane] == self.heads[lane]:
                    continue
                stamp = self.ring[self.starts[lane] + 5 * (self.tails[lane] & self.masks[lane])]
                if stamp <= first:
                    earliest, first, second = lane, stamp, first
                elif stamp > self.watermark and self.tails[lane] < self.due[lane]:
                    return DAMAGED
                elif stamp < second:
                    second = stamp
            if earliest < 0:
                return DONE
            outcome = self.take_run(earliest, second, events, sites)
            if outcome:
                return outcome

    def take_run(self, lane: int, until: int, events: Any, sites: Any) -> int:
        """Takes at least one slot from a lane, and then those stamped up to `until`."""
        start, mask = self.starts[lane], self.masks[lane]
        position, head = self.tails[lane], self.heads[lane]
        to, room, known = 5 * self.count, len(events), len(sites)
        multiplier, fields = 0x9E3779B97F4A7C15, 0xFFFFFFFFFFFF  # typed, unlike literals
        outcome = 0
        while position < head:
            at = start + 5 * (position & mask)
            stamp = self.ring[at]
            if stamp > until and position != self.tails[lane]:
                break
            if to == room:
                outcome = FULL
                break
            address, size = self.ring[at + 1], self.ring[at + 2]
            stack, last = self.ring[at + 3], self.ring[at + 4]
            rest = last & fields
            kind = rest >> 32 & 255
            total = position + stamp + address * 3 + size * 5 + stack * 9 + rest * 17 + 1
            if (total * multiplier >> 48) & 0xFFFF != last >> 48:
                outcome = DAMAGED
                break
            position += 1
            if 1 <= kind <= 5:
                if stack >= known or rest >> 40 > 5 or (address | size) >> 56:
                    outcome = DAMAGED
                    break
                self.time += 1  # an address and a time identify a block
                events[to], events[to + 1], events[to + 2] = self.time, address, size
                events[to + 3], events[to + 4] = sites[stack], rest
                to += 5
            elif kind == 64:
                self.time = max(self.time, address)
            else:
                # A note ends with a slot that repeats its stamp.
                payload = (size + 39) // 40 + 1 if kind > 64 else 0
                if size > (4400 if kind > 64 else 0) or payload > head - position:
                    outcome = DAMAGED
                    break
                self.note[0], self.note[1], self.note[2] = stamp, address, size
                self.note[3], self.note[4] = stack, rest
                for word in range((size + 7) // 8):
                    at = start + 5 * ((position + word // 5) & mask)
                    self.note[5 + word] = self.ring[at + word % 5]
                position += payload
                outcome = NOTE
                break
        self.tails[lane], self.count = position, to // 5
        return outcome
