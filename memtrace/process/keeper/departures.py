"""The anchors that have gone, in memory that the keeper shares with memtrace.

The kernel removes a process's uprobes one by one once their anchor has left its address space, and
the calls that are still seen then look like faults. A notice would come too late: the reader must
know by the time that it reads the first of those events.
"""

import mmap

_MOST_THREAD_IDS = 1 << 22  # the kernel's PID_MAX_LIMIT


class Departures:
    def __init__(self) -> None:
        self._gone = mmap.mmap(-1, _MOST_THREAD_IDS)

    def __contains__(self, thread_id: int) -> bool:
        return bool(self._gone[thread_id])

    def add(self, thread_id: int) -> None:
        self._gone[thread_id] = True

    def discard(self, thread_id: int) -> None:
        self._gone[thread_id] = False
