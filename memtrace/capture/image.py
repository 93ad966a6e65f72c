"""One address space, from exec, fork or attach until exec or exit."""

import time
from collections.abc import Sequence
from typing import Literal

from memtrace.analysis.faults import Fault
from memtrace.binary.allocators import Allocator
from memtrace.binary.perf_map import PerfMap
from memtrace.binary.unwind import RuleKind, rule_at
from memtrace.capture.stacks import Location, RawStack, StackTable
from memtrace.process import procfs
from memtrace.process.memory import Memory
from memtrace.process.modules import ElfFiles, Module, ModuleMap

Origin = Literal["exec", "fork", "attach"]

_AT_BASE, _AT_ENTRY = 7, 9
_SEARCH_FOR_NEW_CODE_EVERY = 0.1


class Image:
    def __init__(
        self,
        pid: int,
        origin: Origin,
        files: ElfFiles,
        stacks: StackTable,
        parent: "Image | None" = None,
        lent_memory: int | None = None,
    ) -> None:
        """Raises OSError if the process is gone or may not be read.

        The origin is "attach" for any process that has run unseen, even if it has a parent.
        """
        self.pid = pid
        self.origin = origin
        self.parent = parent
        self.stacks = stacks
        self.memory = Memory(pid, lent_memory)
        thread = procfs.live_thread(pid) or pid
        self.program = procfs.program(thread)
        self.arguments = procfs.arguments(thread)
        self.modules: ModuleMap = parent.modules.copy() if parent else ModuleMap(files)
        self.unloads = 0  # how often a library has gone
        self.perf_map: PerfMap | None = None  # once it has run code that is in no file
        # For the source to fill in.
        self.allocators: list[Allocator] = list(parent.allocators) if parent else []
        self.faults: list[Fault] = []
        self.gaps: list[str] = []
        self.notes: list[str] = []
        self.private_ranges: list[tuple[int, int]] = []
        self.heap_ranges: list[tuple[int, int]] = []  # hold blocks and nothing else

        self._auxiliary = procfs.auxiliary_vector(thread)
        self._locations: dict[int, Location] = {}
        self._next_search = 0.0
        if origin != "fork" or parent is None:
            self.refresh_modules()

    @property
    def executable(self) -> Module | None:
        return self.modules.find(self._auxiliary.get(_AT_ENTRY, 0))

    @property
    def loader(self) -> Module | None:
        """It is the executable itself if it was run as a command."""
        program = self.executable
        if program and (program.elf.soname or "").startswith("ld-"):
            return program
        return self.modules.find(self._auxiliary.get(_AT_BASE, 0))

    def refresh_modules(self) -> list[Module]:
        """Read the layout again, and return the modules that are new."""
        before = {(module.elf, module.bias) for module in self.modules}
        fresh = self.modules.refresh(self.pid, procfs.live_thread(self.pid))
        gone = before - {(module.elf, module.bias) for module in self.modules}
        self.unloads += bool(gone)
        if fresh or gone:
            self._locations.clear()
        return fresh

    def locate(self, return_address: int) -> Location:
        location = self._locations.get(return_address)
        if location is None:
            call = return_address - 1
            module = self.modules.find(call) or self._search_for_new_code(call)
            location = Location(module.elf, call - module.bias) if module else Location(None, call)
            self._locations[return_address] = location
            if not module:
                self.perf_map = self.perf_map or PerfMap(self.pid)
                self.stacks.perf_maps[call] = self.perf_map
        return location

    def site(self, return_addresses: Sequence[int], cut: bool, allocator: str | None) -> int:
        try:  # most stacks are made of known places, and there may be very many
            locations = tuple(map(self._locations.__getitem__, return_addresses))
        except KeyError:
            locations = tuple(map(self.locate, return_addresses))
        if cut and locations and self.loader and locations[-1].elf is self.loader.elf:
            # The loader's first function, which runs constructors, has no unwind rule.
            cut = rule_at(self.loader.elf, locations[-1].address) != RuleKind.GUESS
        return self.stacks.site(RawStack(locations, cut, allocator))

    def _search_for_new_code(self, address: int) -> Module | None:
        """A library may have come without our hearing of it. JIT code is never found."""
        if time.monotonic() >= self._next_search and not self.refresh_modules():
            self._next_search = time.monotonic() + _SEARCH_FOR_NEW_CODE_EVERY
        return self.modules.find(address)
