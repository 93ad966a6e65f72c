"""The source of `memtrace sample`: the gate picks blocks, and eBPF takes their stacks."""

import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from memtrace.analysis.events import Events
from memtrace.analysis.faults import NO_SITE
from memtrace.binary.allocators import Function, Role
from memtrace.capture.gate.install import Plan
from memtrace.capture.gate.program import load_program
from memtrace.capture.gate.session import Gate, plan_stubs, refusals
from memtrace.capture.image import Image
from memtrace.capture.probes.layout import entry_cookie
from memtrace.capture.probes.links import ProbeSet
from memtrace.capture.probes.program import Program
from memtrace.capture.probes.reader import RingSource
from memtrace.process.keeper.client import Keeper

_MARKERS = (
    Function("gate_allocated", 0, 0, Role.ALLOCATE, pointer_argument=0, size_argument=1),
    Function("gate_freed", 0, 0, Role.FREE, pointer_argument=0),
)
_TAG_SHIFT = 56  # the gate sends the function's number above the size
_TAG_BITS = np.uint64(255 << _TAG_SHIFT)
_OVERFLOW = "the gate had no room for some samples, so estimates are too low; raise --sample-bytes"


@dataclass
class _Sampler:
    gate: Gate
    file: BinaryIO  # shared with forked children, whose probes go on the same file
    sites: dict[int, int] = field(default_factory=dict)  # as walked, and as reported


class SampleSource(RingSource):
    """Yields the allocations and frees of sampled blocks, with their true sizes.

    A block is sampled with the probability 1 - exp(-size / sample_bytes).
    """

    name = "gate"
    unchecked = ("out-of-bounds access", "use after free", "bad frees")
    judges_frees = False
    sees_every_block = False
    drain_when_idle = drain_when_busy = 0.1

    def __init__(self, program: Program, keeper: Keeper, sample_bytes: int) -> None:
        super().__init__(program, keeper)
        self.sample_bytes = sample_bytes
        self._gate_program = load_program("sampler")
        self._samplers: dict[int, _Sampler] = {}

    def begin(self, image: Image) -> None:
        with refusals():
            sampler = self._inherit(image) or self._install(image)
            self._samplers[image.pid] = sampler
            try:
                self._probe(image, sampler)
            except BaseException:
                self.end(image, running=True)
                raise
        sampler.gate.write("gate_seed", secrets.randbits(64))
        sampler.gate.write("gate_sample_bytes", self.sample_bytes)

    def drain(self) -> Iterator[tuple[Image, Events]]:
        for image, events in super().drain():
            tags = events["size"] & _TAG_BITS
            events["size"] ^= tags
            if sampler := self._samplers.get(image.pid):
                walked, places = np.unique(events["stack"] | tags, return_inverse=True)
                sites = [_reported_site(sampler, each) for each in walked.tolist()]
                events["stack"] = np.array(sites, np.uint64)[places]
            yield image, events

    def before_scan(self, image: Image) -> None:
        if self._samplers[image.pid].gate.read("gate_overflows") and _OVERFLOW not in image.gaps:
            image.gaps.append(_OVERFLOW)

    def end(self, image: Image, running: bool) -> None:
        super().end(image, running)
        if sampler := self._samplers.pop(image.pid, None):
            sampler.gate.end(running, list(self._samplers))

    def _inherit(self, image: Image) -> _Sampler | None:
        """A forked child has a copy of the gate, with the blocks that its parent sampled."""
        parent = self._samplers.get(image.parent.pid) if image.parent else None
        if image.origin != "fork" or not parent or parent.gate.image is not image.parent:
            return None
        gate = Gate(self.keeper, image, parent.gate.planner, parent.gate.installed)
        return _Sampler(gate, parent.file, parent.sites) if gate.is_intact() else None

    def _install(self, image: Image) -> _Sampler:
        planner = plan_stubs(self.keeper, image, self._gate_program, records_all=False)
        plan = Plan(planner.program, list(planner.groups.values()))
        gate, descriptor = Gate.install(self.keeper, image, planner, plan)
        return _Sampler(gate, os.fdopen(descriptor, "rb"))

    def _probe(self, image: Image, sampler: _Sampler) -> None:
        watch, descriptor = self.watch(image, image.pid), sampler.file.fileno()
        if not watch.links.sets:
            self.probe_loader(watch)
        if all(probes.descriptor != descriptor for probes in watch.links.sets):
            cookies = {
                self._gate_program.offset(marker.name): entry_cookie(
                    marker, self.walks.function_number(marker.name)
                )
                for marker in _MARKERS
            }
            self.probe(watch, ProbeSet(descriptor, cookies, returns=False))
        self.enable(watch)


def _reported_site(sampler: _Sampler, tag_and_site: int) -> int:
    if tag_and_site not in sampler.sites:
        gate, (tag, site) = sampler.gate, divmod(tag_and_site, 1 << _TAG_SHIFT)
        if site == NO_SITE:
            return site
        stack = gate.image.stacks[site]._replace(allocator=gate.planner.function_name(tag))
        sampler.sites[tag_and_site] = gate.image.stacks.site(gate.without_own_frames(stack))
    return sampler.sites[tag_and_site]
