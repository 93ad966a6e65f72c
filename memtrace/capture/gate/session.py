"""memtrace's side of the gate in one process, from planning to removal."""

import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from memtrace.binary.allocators import CustomAllocator, find_allocators
from memtrace.capture.gate import install
from memtrace.capture.gate.headroom import require_address_space
from memtrace.capture.gate.install import GateInUseError, Installed, Plan
from memtrace.capture.gate.integrity import call_stopped, restore_and_check, whole_modules
from memtrace.capture.gate.program import GateProgram
from memtrace.capture.gate.remote import run_loader
from memtrace.capture.gate.stubs import Planner
from memtrace.capture.image import Image
from memtrace.capture.source import UntraceableError
from memtrace.capture.stacks import Location, RawStack
from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.keeper.client import Keeper

_TRIES_TO_REUSE = 10


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except MemtraceError as error:
        raise UntraceableError(str(error)) from None
    except ProcessLookupError:
        raise UntraceableError("it has exited") from None
    except OSError as error:
        raise UntraceableError(f"the gate could not be installed ({error.strerror})") from None


def plan_stubs(
    keeper: Keeper,
    image: Image,
    program: GateProgram,
    records_all: bool,
    custom: Sequence[CustomAllocator] = (),
) -> Planner:
    if "shstk" in procfs.status(image.pid).get("x86_Thread_features", ""):
        raise UntraceableError("it runs with a shadow stack, which the gate would violate")
    if image.origin == "exec":
        call_stopped(keeper, image.pid, run_loader, image.loader is None)
        image.refresh_modules()
    found = [(m, each) for m in whole_modules(image) for each in find_allocators(m.elf, custom)]
    image.allocators = [allocator for _, allocator in found]
    if not found:
        raise UntraceableError("no allocator was found in it; keep the program's symbols")
    restore_and_check(keeper, image, image.allocators)
    planner = Planner(program, image.modules, records_all)
    for module, allocator in found:
        planner.add_allocator(module, allocator.functions)
    return planner


class Gate:
    def __init__(self, keeper: Keeper, image: Image, planner: Planner, installed: Installed):
        self.image, self.planner, self.installed = image, planner, installed
        self._keeper, self._program = keeper, planner.program
        self._code = range(installed.gate, self.address("gate_state"))
        image.private_ranges.append((installed.gate, installed.end))

    @classmethod
    def install(
        cls, keeper: Keeper, image: Image, planner: Planner, plan: Plan
    ) -> tuple["Gate", int]:
        """Also returns a descriptor of the ring if there is one, or else of the gate's code."""
        require_address_space(image.pid, plan.size)
        tries = _TRIES_TO_REUSE if image.origin == "attach" else 1  # a held thread stays put
        for tries_left in reversed(range(tries)):
            try:
                done = call_stopped(
                    keeper, image.pid, install.install, image.pid, plan, not tries_left
                )
                break
            except GateInUseError:
                time.sleep(0.01)
        return cls(keeper, image, planner, done), os.open(done.file, os.O_RDWR)

    def address(self, symbol: str) -> int:
        return self.installed.gate + self._program.offset(symbol)

    def read_bytes(self, symbol: str) -> bytes:
        return self.image.memory.read(self.address(symbol), self._program.size(symbol))

    def read(self, symbol: str) -> int | None:
        """None once the address space is gone."""
        data = self.read_bytes(symbol)
        return int.from_bytes(data, "little") if data else None

    def write(self, symbol: str, *values: int) -> None:
        data = struct.pack(f"<{len(values)}Q", *values)[: self._program.size(symbol)]
        with suppress(OSError):  # the address space is gone
            self.image.memory.write(self.address(symbol), data)

    def is_intact(self) -> bool:
        read = self.image.memory.read
        return all(read(p.address, len(p.jump)) == p.jump for p in self.installed.patches)

    def end(self, running: bool, known: Sequence[int]) -> None:
        if running:
            self._remove(known)
        image = self.image
        image.refresh_modules()
        for elf in {m.elf for m in image.modules} - {each.elf for each in image.allocators}:
            for allocator in find_allocators(elf):
                image.gaps.append(
                    f"{allocator.name} in {elf.path} was loaded after the gate was installed, "
                    "and was not traced; attach again"
                )

    def _remove(self, known: Sequence[int]) -> None:
        """Also from any child that was forked too late to become one of the `known` processes."""
        pending = [self.image.pid]
        while pending:
            pid = pending.pop()
            try:
                call_stopped(self._keeper, pid, install.remove, pid, self.installed.patches)
                children = set(procfs.children(pid)).difference(known)
                pending += filter(self._keeper.is_traced, children)
            except OSError:
                pass  # it has exited
            except MemtraceError as error:
                self.image.notes.append(f"the gate stays in process {pid}, idle: {error}")

    def without_own_frames(self, stack: RawStack) -> RawStack:
        """A block may be recorded by a call within the allocator, beneath the gate's frames."""
        locations = [each for each in stack.locations if not self._is_own(each)]
        allocator = stack.allocator
        while len(locations) > 1 and (function := self.planner.function_at(locations[0])):
            allocator = function.name
            del locations[0]
        return RawStack(tuple(locations), stack.cut, allocator)

    def _is_own(self, location: Location) -> bool:
        in_gate = location.elf is None and location.address in self._code
        return in_gate or location in self.planner.borrowed_frames
