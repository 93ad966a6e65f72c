"""Gives sites their frames: functions, files and lines."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from memtrace.analysis.faults import NO_SITE
from memtrace.binary.elf import ElfFile
from memtrace.binary.perf_map import jit_frames
from memtrace.binary.symbols import Symbolizer
from memtrace.capture.stacks import Location, StackTable
from memtrace.report.frames import headline
from memtrace.report.model import CUT, Dependent, Finding, Frame, Holder, Stack, Stacks
from memtrace.tracer.drafts import Draft, HolderDraft
from memtrace.tracer.sites import from_allocators_caller


class Named(NamedTuple):
    stack: Stack
    allocator: str | None


class Namer:
    def __init__(self, stacks: StackTable, debug_folders: Sequence[str]) -> None:
        self._stacks = stacks
        self._symbolizer = Symbolizer(debug_folders)
        self._frames: dict[Location, tuple[Frame, ...]] = {}
        self._named = {NO_SITE: Named((), None)}

    def __getitem__(self, site: int) -> Named:
        if site not in self._named:
            self.prepare([site])
        return self._named[site]

    def prepare(self, sites: Iterable[int]) -> None:
        """Name many at once, which is much quicker."""
        stacks = {
            site: from_allocators_caller(self._stacks[site])
            for site in set(sites) - self._named.keys()
        }
        unknown: dict[ElfFile | None, list[Location]] = defaultdict(list)
        every = set(chain.from_iterable(stack.locations for stack in stacks.values()))
        for location in every - self._frames.keys():
            unknown[location.elf].append(location)
        for elf, locations in unknown.items():
            addresses = [location.address for location in locations]
            if elf:
                frames = self._symbolizer.frames(elf, addresses)
            else:
                frames = jit_frames(self._stacks.perf_maps, addresses)
            self._frames.update(zip(locations, frames, strict=True))
        for site, stack in stacks.items():
            named = chain.from_iterable(map(self._frames.__getitem__, stack.locations))
            self._named[site] = Named((*named, CUT) if stack.cut else tuple(named), stack.allocator)

    def holder(self, draft: HolderDraft | None) -> Holder | None:
        if draft is None:
            return None
        through = [headline(self[site].stack) for site in draft.through]
        return replace(draft.holder, through=through)

    def finding(self, draft: Draft) -> Finding:
        allocated, freed, detected = self[draft.allocated], self[draft.freed], self[draft.detected]
        return replace(
            draft.finding,
            stacks=Stacks(allocated.stack, freed.stack, detected.stack),
            allocated_by=allocated.allocator,
            released_by=detected.allocator or freed.allocator,
            dependents=[
                Dependent(count, size, self[site].stack)
                for site, (count, size) in draft.dependents.items()
            ],
            holder=self.holder(draft.holder),
        )
