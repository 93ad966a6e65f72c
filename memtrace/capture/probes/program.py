"""The loaded BPF program and its maps."""

import mmap
import os
import random

import numpy as np

from memtrace.capture.probes import features, kernel, layout
from memtrace.capture.probes.compiler import Compilation, NoProbesError, thread_bytes
from memtrace.capture.probes.kernel import AttachType, MapType, ProgramType
from memtrace.capture.probes.layout import Map
from memtrace.capture.probes.ring import Ring

MOST_PROCESSES = 8192  # at one time
# Beyond 8192, the state of the longest idle is dropped. Each processor hoards 128 free entries.
_MOST_THREADS = 8192 + 128 * (os.cpu_count() or 1)


class Program:
    def __init__(self, compilation: Compilation, ring_bytes: int = 32 << 20) -> None:
        try:
            self._create_maps(compilation.depth, ring_bytes)
            self.depth = compilation.depth
            self.multi = features.has_multi_links()
            self.code = compilation.result()
            self._on_probe: dict[bool, int] = {}
            self.on_probe(self.multi)
        except OSError as error:
            raise NoProbesError(
                f"the kernel refused the probes ({error.strerror}); `memtrace doctor` tells more"
            ) from None

    def load(self, function: str, kind: ProgramType, attach: AttachType) -> int:
        return kernel.load_program(self.code[function], self.maps, kind, attach)

    def on_probe(self, multi: bool) -> int:
        """Each kind of link needs a copy of the program that was loaded for it."""
        if multi not in self._on_probe:
            attach = AttachType.UPROBE_MULTI if multi else AttachType.DEFAULT
            self._on_probe[multi] = self.load("on_probe", ProgramType.UPROBE, attach)
        return self._on_probe[multi]

    def is_overloaded(self) -> bool:
        """Fuller than the hold signal lets the rings get, so some thread is blocking it."""
        return self.events.is_fuller_than(1 / 4) or self.stacks.is_fuller_than(1 / 4)

    def install_rule(self, seed: int, return_address: int, rule: int) -> None:
        key = layout.rule_key(seed, return_address)
        first = (key >> 64 - layout.RULE_BUCKET_BITS) * layout.RULE_WAYS
        entry = (key & 0xFFFFFFFF) << 32 | rule
        bucket = self._rules[first : first + layout.RULE_WAYS].tolist()
        if entry not in bucket:
            way = bucket.index(0) if 0 in bucket else random.randrange(layout.RULE_WAYS)
            self._rules[first + way] = entry

    def _create_maps(self, depth: int, ring_bytes: int) -> None:
        self.events, self.stacks = Ring(ring_bytes), Ring(max(ring_bytes // 2, 1 << 20))
        self.maps: dict[int, int] = {
            Map.EVENTS: self.events.descriptor,
            Map.STACKS: self.stacks.descriptor,
            Map.THREADS: kernel.create_map(MapType.LRU_HASH, 8, thread_bytes(depth), _MOST_THREADS),
            Map.BLANK_THREAD: kernel.create_map(MapType.ARRAY, 4, thread_bytes(depth), 1),
            Map.SENT_STACKS: kernel.create_map(MapType.ARRAY, 4, 8, 1 << layout.SENT_STACK_BITS),
        }
        slots = self._mapped_array(Map.SLOTS, layout.SLOT.itemsize, MOST_PROCESSES)
        self.slots = np.frombuffer(slots, layout.SLOT)
        rules = self._mapped_array(Map.RULES, 8 * layout.RULE_WAYS, 1 << layout.RULE_BUCKET_BITS)
        self._rules = memoryview(rules).cast("Q")

    def _mapped_array(self, name: int, size: int, count: int) -> mmap.mmap:
        self.maps[name] = kernel.create_map(MapType.ARRAY, 4, size, count, kernel.MAPPABLE)
        return mmap.mmap(self.maps[name], size * count)
