"""The uprobes of one process, on either kind of link."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from memtrace.capture.probes import kernel, layout
from memtrace.capture.probes.program import Program
from memtrace.process import procfs

# Closing a link waits for a grace period of some 90 ms, which many can share.
_closers = ThreadPoolExecutor(64)


class ProbeSet(NamedTuple):
    """Probes in one file. The cookies, by file offset, lack the slot."""

    descriptor: int
    cookies: dict[int, int]
    returns: bool


class Links:
    def __init__(self, program: Program, slot: int, pid: int, anchor: int) -> None:
        """The kernel finds the address space through `anchor`, which must be a live thread.

        A uprobe_multi link can name only the main thread, so without that one perf events serve.
        """
        self._pid = pid
        self.sets: list[ProbeSet] = []
        self._program = program
        self._slot = slot
        self.anchor = anchor
        self.generation = 0
        self._descriptors: dict[int, bool] = {}  # whether each is for return probes
        self._lingering: dict[Iterator[None], list[int]] = {}  # by the calls that they wait for
        self._closing: list[Future[None]] = []

    @property
    def multi(self) -> bool:
        return self._program.multi and self.anchor == self._pid

    @property
    def closed(self) -> bool:
        return not self._descriptors and all(closing.done() for closing in self._closing)

    def add(self, probes: ProbeSet) -> None:
        self._link(probes)
        self.sets.append(probes)

    def move_to(self, anchor: int) -> None:
        """Set the same probes through another thread. They count once the slot's generation is
        switched to the new one."""
        old, self._descriptors = self._descriptors, {}
        self.anchor, self.generation = anchor, (self.generation + 1) % 256
        try:
            for probes in self.sets:
                self._link(probes)
        finally:
            self._close(link for link, returns in old.items() if not returns)
            self._linger([link for link, returns in old.items() if returns])

    def close(self) -> None:
        for descriptors in (self._descriptors, *self._lingering.values()):
            self._close(descriptors)
        self._descriptors, self._lingering = {}, {}

    def _linger(self, return_links: list[int]) -> None:
        """Since Linux 6.13, a perf event misses the return of a call that began before it."""
        self._lingering[procfs.calls_in_flight(self._pid)] = return_links
        for calls in list(self._lingering):
            if next(calls, "returned"):
                self._close(self._lingering.pop(calls))

    def _close(self, descriptors: Iterable[int]) -> None:
        self._closing += [_closers.submit(os.close, descriptor) for descriptor in descriptors]

    def _link(self, probes: ProbeSet) -> None:
        program, path = self._program.on_probe(self.multi), f"/proc/self/fd/{probes.descriptor}"
        owner = layout.slot_cookie(self._slot, self.generation)
        cookies = {offset: cookie | owner for offset, cookie in probes.cookies.items()}
        if self.multi and cookies:
            link = kernel.link_uprobes(program, path, cookies, self.anchor, probes.returns)
            self._descriptors[link] = probes.returns
            return
        for offset, cookie in cookies.items():
            link = kernel.link_perf_uprobe(
                program, path, offset, cookie, self.anchor, probes.returns
            )
            self._descriptors[link] = probes.returns
