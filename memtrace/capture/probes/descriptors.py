"""Descriptor events from a tracepoint on system calls: the twin of bpf/descriptors.c."""

import os
import struct
from collections import Counter
from pathlib import Path

import numpy as np

from memtrace.capture.image import Image
from memtrace.capture.probes import kernel
from memtrace.capture.probes.compiler import Compilation, NoProbesError
from memtrace.capture.probes.features import require_probes
from memtrace.capture.probes.kernel import AttachType, MapType, ProgramType
from memtrace.capture.probes.layout import SlotFlag
from memtrace.capture.probes.program import MOST_PROCESSES, Program
from memtrace.capture.probes.reader import RingSource
from memtrace.capture.source import UntraceableError
from memtrace.process import procfs
from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.messages import HOLD_SIGNAL

_SCOPE_MAP, _SLOTS_BY_PID_MAP = 32, 33
_MOST_NAMESPACES, _FILTER_BYTES = 32, 1 << 16
_SCOPE = np.dtype(
    [
        ("namespace_count", "u8"),
        ("namespaces", "u8", (_MOST_NAMESPACES, 2)),
        ("filter", "u1", _FILTER_BYTES),
    ]
)
_PID_KEY, _SLOT_NUMBER = struct.Struct("II"), struct.Struct("I")
_FIRST_NAMESPACE_INODE = 0xEFFFFFFC
_RING_BYTES = 32 << 20


class CallProgram(Program):
    """With rings of its own, so that it can run beside any source of heap events."""

    def __init__(self, depth: int) -> None:
        compilation = Compilation("descriptors.c", ["on_call_return"], depth)
        self.depth = depth
        try:
            self._create_maps(depth, _RING_BYTES)
            scope = self._mapped_array(_SCOPE_MAP, _SCOPE.itemsize, 1)
            self.scope = np.frombuffer(scope, _SCOPE)[0]
            self.maps[_SLOTS_BY_PID_MAP] = kernel.create_map(
                MapType.HASH, _PID_KEY.size, _SLOT_NUMBER.size, MOST_PROCESSES
            )
            self.code = compilation.result()
            program = self.load("on_call_return", ProgramType.RAW_TRACEPOINT, AttachType.DEFAULT)
            self.link = kernel.link_raw_tracepoint(program, "sys_exit")
        except OSError as error:
            raise NoProbesError(
                f"the kernel refused to trace system calls ({error.strerror}); "
                "--fds needs CONFIG_FTRACE_SYSCALLS, or `run --guard`"
            ) from None


class CallSource(RingSource):
    name = "probes"
    sets_uprobes = False
    program: CallProgram

    def __init__(self, keeper: Keeper, depth: int) -> None:
        try:
            require_probes()
        except NoProbesError as error:
            raise NoProbesError(f"--fds watches system calls here, but {error}") from None
        super().__init__(CallProgram(depth), keeper)
        self.walks.function_number("syscall")
        self._has_kernels_pids = Path("/proc/self/ns/pid").stat().st_ino == _FIRST_NAMESPACE_INODE
        self._keys: dict[int, tuple[int, int]] = {}  # by pid: its number and namespace for BPF
        self._users: Counter[int] = Counter()  # of each place in the filter
        self._loading: set[Image] = set()

    def begin(self, image: Image) -> None:
        key = (image.pid, 0) if self._has_kernels_pids else self._inner_pid(image.pid)
        watch = self.watch(image, image.pid)
        self._keys[image.pid] = key
        self._count_in_filter(key[0], 1)
        slots_by_pid = self.program.maps[_SLOTS_BY_PID_MAP]
        kernel.set_element(slots_by_pid, _PID_KEY.pack(*key), _SLOT_NUMBER.pack(watch.slot))
        if image.origin == "exec" and image.loader:
            self._loading.add(image)  # the keeper takes the first hold for the loader's
        else:
            self._allow_holds(image)

    def libraries_changed(self, image: Image) -> None:
        self.on_libraries(self.watches[image.pid], image.pid)
        if image in self._loading:
            self._loading.remove(image)
            self._allow_holds(image)

    def end(self, image: Image, running: bool) -> None:
        key = self._keys.pop(image.pid)
        # A process that has been reaped may have passed its number on already.
        if self._count_in_filter(key[0], -1) == 0 or key not in self._keys.values():
            kernel.delete_element(self.program.maps[_SLOTS_BY_PID_MAP], _PID_KEY.pack(*key))
        self._loading.discard(image)
        super().end(image, running)

    def close(self) -> None:
        os.close(self.program.link)

    def _allow_holds(self, image: Image) -> None:
        """Only in a launched program, and one with no use of its own for the signal."""
        handled = int(procfs.status(image.pid).get("SigCgt", "0"), 16) >> HOLD_SIGNAL - 1 & 1
        if self.keeper.holds_for_ever and not handled:
            self.program.slots["flags"][self.watches[image.pid].slot] = SlotFlag.PATIENT

    def _count_in_filter(self, pid: int, change: int) -> int:
        place = pid % _FILTER_BYTES
        self._users[place] += change
        self.program.scope["filter"][place] = self._users[place] > 0
        return self._users[place]

    def _inner_pid(self, pid: int) -> tuple[int, int]:
        """Its number in its own namespace, and that namespace's place in the list."""
        try:
            file = Path(f"/proc/{procfs.live_thread(pid) or pid}/ns/pid").stat()
            number = int(procfs.status(pid)["NStgid"].split()[-1])
        except (OSError, KeyError):
            raise UntraceableError("its PID namespace could not be found") from None
        name = [os.major(file.st_dev) << 20 | os.minor(file.st_dev), file.st_ino]
        scope = self.program.scope
        names = scope["namespaces"].tolist()
        if name in names:
            return number, names.index(name)
        free = set(range(_MOST_NAMESPACES)) - {place for _, place in self._keys.values()}
        if not free:
            raise UntraceableError(f"--fds follows at most {_MOST_NAMESPACES} PID namespaces")
        place = min(free)
        scope["namespaces"][place] = name
        scope["namespace_count"] = max(int(scope["namespace_count"]), place + 1)
        return number, place


class LoaderSource(RingSource):
    """Takes the place of the allocator probes under --no-heap: stacks still need the libraries."""

    name = "probes"
    sees_every_block = False
    drain_when_idle = 0.1

    def begin(self, image: Image) -> None:
        with self.starting(image) as watch:
            if not watch.links.sets:
                self.probe_loader(watch)

    def share(self, image: Image, pid: int) -> None:
        """A vfork child loads no library."""
