"""The ring's layout and header: the twin of guard/recorder/ring.h. Cheap to import."""

import fcntl
import mmap
import os
from pathlib import Path

MAGIC = 0x31676E6972746D6D
LANES = 64
HEADER_BYTES = 3 * 4096
SLOT_BYTES = 40
NOTE_MAX_BYTES = 4400
NOTE_STACK = 65
NOTE_OWN = 80
LONGEST_LANES = [1 << bits for bits in range(13, 23)]

# Positions in the header, in words.
MAGIC_WORD, HEARTBEAT_WORD, CLOSED_WORD, INCLUDERS_WORD = 0, 1, 2, 3
HEAD_WORD, DROPPED_WORD, LANE_WORDS = 16, 17, 16

SIZE_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def lane_slots(longest: int) -> list[int]:
    return [longest] * 2 + [longest // 4] * 6 + [longest // 32] * (LANES - 8)


def ring_bytes(longest: int) -> int:
    return HEADER_BYTES + sum(lane_slots(longest)) * SLOT_BYTES


def ticks_agree() -> bool:
    """The kernel offers the time-stamp counter as a clock only while all processors agree on it."""
    try:
        clocks = Path("/sys/devices/system/clocksource/clocksource0/available_clocksource")
        return "tsc" in clocks.read_text().split()
    except OSError:
        return False


class Ring:
    """A mapped ring. The descriptor is a memfd made with MFD_ALLOW_SEALING; the caller keeps it.

    Raises OSError or ValueError for anything else.
    """

    def __init__(self, descriptor: int) -> None:
        # If the target could shrink the file, a read of the mapping would kill memtrace.
        if fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & SIZE_SEALS != SIZE_SEALS:
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, SIZE_SEALS)
        size = os.fstat(descriptor).st_size
        self.longest_lane = LONGEST_LANES[list(map(ring_bytes, LONGEST_LANES)).index(size)]
        self.words = memoryview(mmap.mmap(descriptor, size)).cast("Q")
        self._beats = 0

    def beat(self) -> None:
        """A writer that waits for room gives up after a few seconds without this."""
        self._beats += 1
        self.words[HEARTBEAT_WORD] = self._beats

    def close(self) -> None:
        """Tells the writer never to wait again. The mapping goes with the last reference."""
        self.words[CLOSED_WORD] = 1
