"""New processes whose first stop came before their parent's report of the fork.

A parent that is killed in mid-call never reports, so none waits for long.
"""

import math
import time

_LONGEST_WAIT = 0.2


class Newborns:
    def __init__(self) -> None:
        self._waiting: dict[int, tuple[float, int]] = {}  # deadline and wait status, by pid

    @property
    def deadline(self) -> float:
        return min((deadline for deadline, _ in self._waiting.values()), default=math.inf)

    def add(self, pid: int, status: int) -> None:
        self._waiting[pid] = time.monotonic() + _LONGEST_WAIT, status

    def take(self, pid: int) -> int | None:
        return self._waiting.pop(pid)[1] if pid in self._waiting else None

    def orphans(self) -> list[int]:
        now = time.monotonic()
        return [pid for pid, (deadline, _) in self._waiting.items() if deadline <= now]
