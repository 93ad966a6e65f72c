"""Numbers for call stacks. A frame is kept as a place in a file, which outlives the process."""

from typing import NamedTuple

from memtrace.binary.elf import ElfFile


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
        self._numbers = {self._stacks[0]: 0}

    def __len__(self) -> int:
        return len(self._stacks)

    def __getitem__(self, site: int) -> RawStack:
        return self._stacks[site]

    def site(self, stack: RawStack) -> int:
        number = self._numbers.setdefault(stack, len(self._stacks))
        if number == len(self._stacks):
            self._stacks.append(stack)
        return number
