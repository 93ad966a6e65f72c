"""A source that reads the BPF rings. Subclasses say what to probe."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from memtrace.analysis.events import EventKind, Events, loss_event
from memtrace.capture.image import Image
from memtrace.capture.probes.layout import LOADER_COOKIE, SlotFlag
from memtrace.capture.probes.links import Links, ProbeSet
from memtrace.capture.probes.program import MOST_PROCESSES, Program
from memtrace.capture.probes.walks import StackIds, Walks
from memtrace.capture.source import Source, UntraceableError
from memtrace.process.keeper.client import Keeper

_LONGEST_PAUSE_TO_MOVE = 30.0
_LOADER_STATE_OFFSET = 24  # of r_state in struct r_debug


@dataclass(eq=False)
class Watch:
    """One process's share of the BPF program."""

    slot: int
    ids: StackIds
    links: Links
    lost: int = 0  # as far as the table has been told
    unloads: int = 0
    seed_is_shared: bool = False


class RingSource(Source):
    sets_uprobes = True

    def __init__(self, program: Program, keeper: Keeper, flags: SlotFlag = SlotFlag.ENABLED):
        self.program = program
        self.keeper = keeper
        self.walks = Walks(program)
        self.watches: dict[int, Watch] = {}  # by pid
        self._flags = flags | SlotFlag.ENABLED
        self._by_slot: dict[int, Watch] = {}
        self._retired: list[Watch] = []

    @property
    def wake_on(self) -> tuple[int, ...]:
        return (self.program.stacks.descriptor,)

    def watch(self, image: Image, pid: int) -> Watch:
        """Give a process a slot, and the probes of the one that it is a copy of. Then `enable`."""
        original = image if pid != image.pid else image.parent if image.origin == "fork" else None
        model = self.watches.get(original.pid) if original else None
        anchor = (self.sets_uprobes and self.keeper.choose_anchor(pid)) or pid
        slot = self._free_slot()
        watch = Watch(
            slot, StackIds(image, random.getrandbits(64)), Links(self.program, slot, pid, anchor)
        )
        self.watches[pid] = self._by_slot[slot] = watch
        self.program.slots[slot] = (watch.ids.seed, 0, 0, 0, 0, 0, 0)
        if model:
            watch.ids.seed, watch.ids.sites = model.ids.seed, model.ids.sites
            watch.seed_is_shared = True
            model.seed_is_shared |= pid == image.pid
            for name in ("seed", "loader_state"):
                self.program.slots[name][slot] = self.program.slots[name][model.slot]
            for probes in model.links.sets:
                self.probe(watch, probes)
        return watch

    @contextmanager
    def starting(self, image: Image) -> Iterator[Watch]:
        """For setting an image's probes. They count from the end of the block."""
        watch = self.watch(image, image.pid)
        try:
            yield watch
        except UntraceableError:
            self.unshare(image.pid)
            raise
        if image.origin == "exec" and image.loader:
            self.keeper.expect_start_up_hold(image.pid)
        self.enable(watch)

    def probe(self, watch: Watch, probes: ProbeSet) -> None:
        try:
            watch.links.add(probes)
        except PermissionError:
            raise UntraceableError("uprobes are not permitted; they need CAP_SYS_ADMIN") from None
        except OSError as error:
            raise UntraceableError(f"the kernel refused a uprobe ({error.strerror})") from None

    def probe_loader(self, watch: Watch) -> None:
        """The loader calls this empty function around each change, for debuggers."""
        loader = watch.ids.image.loader or watch.ids.image.executable
        if loader and (hook := loader.elf.symbol("_dl_debug_state")):
            if state := loader.elf.symbol("_r_debug"):
                address = loader.bias + state.address + _LOADER_STATE_OFFSET
                self.program.slots["loader_state"][watch.slot] = address
            cookies = {loader.elf.file_offset(hook.address): LOADER_COOKIE}
            self.probe(watch, ProbeSet(loader.elf.descriptor, cookies, returns=False))

    def enable(self, watch: Watch) -> None:
        self.program.slots["flags"][watch.slot] = self._flags

    def on_libraries(self, watch: Watch, thread: int) -> None:
        """Read the layout again. Rules and ids go stale where it has lost a library, and where
        another process with the same seed may load a different one."""
        image = watch.ids.image
        image.refresh_modules()
        if watch.seed_is_shared or image.unloads != watch.unloads:
            watch.unloads, watch.seed_is_shared = image.unloads, False
            self._reseed(watch)

    def _reseed(self, watch: Watch) -> None:
        self.program.slots["seed"][watch.slot] = watch.ids.seed = random.getrandbits(64)

    def share(self, image: Image, pid: int) -> None:
        if self.watches[
            image.pid
        ].links.multi:  # perf events go by address space, so they cover the child already
            self.enable(self.watch(image, pid))

    def unshare(self, pid: int) -> None:
        if watch := self.watches.pop(pid, None):
            self.program.slots["flags"][watch.slot] = 0
            watch.links.close()
            self._retired.append(watch)

    def end(self, image: Image, running: bool) -> None:
        self.unshare(image.pid)

    def move_anchor(self, image: Image) -> bool:
        watch = self.watches[image.pid]
        old = watch.links.anchor
        self.program.on_probe(multi=False)  # takes a while, so before the pause
        # In a pause, no call can fall between the old probes and the new.
        paused = self.keeper.pause(image.pid, min(self.keeper.patience, _LONGEST_PAUSE_TO_MOVE))
        if (anchor := self.keeper.choose_anchor(image.pid, instead_of=old)) is None:
            self.keeper.resume(image.pid)
            return True
        try:
            watch.links.move_to(anchor)
            self.program.slots["generation"][watch.slot] = watch.links.generation
        except OSError:
            paused = None
        return bool(self.keeper.resume(image.pid) and paused) and old not in self.keeper.departures

    def drain(self) -> Iterator[tuple[Image, Events]]:
        reusable = [watch for watch in self._retired if watch.links.closed]
        watches = list(self._by_slot.values())
        losses = self.program.slots["lost"][[watch.slot for watch in watches]].tolist()
        # A stack is sent before its event, so this order leaves no id undefined.
        events = self.program.events.events(self.program.events.end)
        self.walks.read(lambda slot: self._by_slot[slot].ids if slot in self._by_slot else None)
        adrift = [watch for watch in self.watches.values() if self._is_adrift(watch)]
        for watch in adrift:
            unsound = (events["detail"] == watch.slot) & (events["kind"] != EventKind.LIBRARIES)
            events = events[~unsound]
            yield watch.ids.image, loss_event(max(1, int(unsound.sum())))
        for slot in np.flatnonzero(np.bincount(events["detail"])).tolist():
            watch, batch = self._by_slot[slot], events[events["detail"] == slot]
            self.walks.translate(watch.ids, batch)
            for index in np.flatnonzero(batch["kind"] == EventKind.LOSS):
                batch["size"][index] = self._newly_lost(watch, int(batch["size"][index]))
            if len(watch.ids.sites) > watch.ids.image.stacks.most:
                watch.ids.older, watch.ids.sites = watch.ids.sites, {}
                self._reseed(watch)
            yield watch.ids.image, batch
            loading = batch["thread"][batch["kind"] == EventKind.LIBRARIES]
            if len(loading) and watch not in self._retired:
                self.on_libraries(watch, int(loading[-1]))
        for watch, lost in zip(watches, losses, strict=True):
            if lost > watch.lost:  # no event has followed the loss yet
                yield watch.ids.image, loss_event(self._newly_lost(watch, lost))
        for watch in reusable:
            self._retired.remove(watch)
            del self._by_slot[watch.slot]

    def _is_adrift(self, watch: Watch) -> bool:
        return self.sets_uprobes and watch.links.anchor in self.keeper.departures

    @staticmethod
    def _newly_lost(watch: Watch, total: int) -> int:
        news, watch.lost = max(0, total - watch.lost), max(total, watch.lost)
        return news

    def _free_slot(self) -> int:
        for slot in range(MOST_PROCESSES):
            if slot not in self._by_slot:
                return slot
        raise UntraceableError(f"more than {MOST_PROCESSES} processes are being traced at once")
