"""Numbers for call stacks. A frame is kept as a place in a file, which outlives the process."""

import math
from typing import NamedTuple

from memtrace.analysis.faults import NO_SITE
from memtrace.binary.elf import ElfFile
from memtrace.binary.perf_map import PerfMap

_FRAMES_WHEN_CROWDED = 6


class Location(NamedTuple):
    elf: ElfFile | None
    address: int  # of the call, in the file; or in the process where there is no file


class RawStack(NamedTuple):
    locations: tuple[Location, ...]
    cut: bool
    allocator: str | None  # the function that was called


class StackTable:
    """One for a whole run, so that the same stack in two processes is one site."""

    def __init__(self) -> None:
        self._stacks = [RawStack((), True, None)]  # NO_SITE
        self.perf_maps: dict[int, PerfMap] = {}  # for each address that is in no file
        self.called: set[str | None] = set()  # the `allocator` of every site
        self._numbers = {self._stacks[0]: 0}
        # Past half of this, new stacks are cut short, so that recursion cannot fill the table.
        self.most = math.inf

    def __len__(self) -> int:
        return len(self._stacks)

    def __getitem__(self, site: int) -> RawStack:
        return self._stacks[site]

    def site(self, stack: RawStack) -> int:
        if 2 * len(self._stacks) >= self.most and stack not in self._numbers:
            if len(stack.locations) > _FRAMES_WHEN_CROWDED:
                stack = RawStack(stack.locations[:_FRAMES_WHEN_CROWDED], True, stack.allocator)
            if len(self._stacks) >= self.most:
                return self._numbers.get(stack, NO_SITE)
        number = self._numbers.setdefault(stack, len(self._stacks))
        if number == len(self._stacks):
            self._stacks.append(stack)
            self.called.add(stack.allocator)
        return number
