"""An image, with all that the tracer has learnt about it."""

import functools
import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.faults import Fault
from memtrace.analysis.ledger import Ledger
from memtrace.analysis.reachability import Blocks
from memtrace.analysis.table import SITE_TOTALS
from memtrace.capture.image import Image
from memtrace.capture.source import Source
from memtrace.process import procfs
from memtrace.report.model import Process
from memtrace.tracer import bad_frees
from memtrace.tracer.sites import is_judged


@dataclass(eq=False)
class Lineage:
    """Processes that share blocks through fork, so that each lost one is reported once."""

    reported: set[tuple[int, int]] = field(default_factory=set)  # address and time


class Traced:
    def __init__(self, image: Image, source: Source, whole: bool, parent: "Traced | None") -> None:
        """With a `parent`, the table starts as a copy of that one's."""
        self.image = image
        self.record = Process(pid=image.pid, program=image.program, arguments=image.arguments)
        self.named = False  # the user's own choice, or a fork of it
        self.leaks_count = True  # false for a child program of the system's
        self.faults: dict[tuple[object, ...], list[Fault]] = {}
        self.modules_checked = 0
        self.first_session = procfs.session(image.pid)  # of its oldest traced ancestor
        self.born = time.monotonic()
        self.lineage: Lineage = parent.lineage if parent else Lineage()
        self.inherited_until = self.shared_until = time.monotonic_ns() if parent else 0
        self._source = source
        if parent:
            parent.shared_until = self.inherited_until
            self.ledger: Ledger = parent.ledger.copy_for_child()
        else:
            self.start_afresh(whole)

    def start_afresh(self, whole: bool) -> None:
        judge = functools.cache(functools.partial(is_judged, self.image))
        whole = whole and self._source.sees_every_block
        self.ledger = Ledger(whole, judge if self._source.judges_frees else None)

    def add_leak_gap(self, reason: str) -> None:
        """Leaks of a system program are no findings anyway, and `yes | head` ends by a signal."""
        if self.leaks_count:
            self.image.gaps.append(reason)

    def collect_faults(self) -> list[Fault]:
        """Take the faults of the table and the source. Returns those unlike any before."""
        faults, self.image.faults = [*self.ledger.take_faults(), *self.image.faults], []
        news = []
        for fault in bad_frees.confirm(self.image, faults):
            key = fault.kind, fault.allocated, fault.freed, fault.detected
            alike = self.faults.setdefault(key, [])
            if not alike:
                news.append(fault)
            # The table goes on counting in the first, so repeats are summed in a second.
            if len(alike) < 2:
                alike.append(fault)
            else:
                alike[1].count += fault.count
        return news

    def site_totals(self) -> NDArray[np.void]:
        """Blocks that came through fork are the parent's to count."""
        count = len(self.image.stacks)
        totals = np.zeros(count, SITE_TOTALS)
        for table in self.ledger.tables:
            add_totals(totals, table.site_totals(count))
        if self.inherited_until:
            blocks = self.ledger.live_blocks()
            own = blocks[blocks["time"] > self.inherited_until]
            totals["live_count"] = np.bincount(own["site"], minlength=count)
            totals["live_bytes"] = np.bincount(own["site"], own["size"], count)
        return totals

    def first_to_report(self, blocks: Blocks) -> NDArray[np.bool_]:
        first = np.ones(len(blocks), np.bool_)
        shared = np.flatnonzero(blocks["time"] <= self.shared_until)
        keys = blocks[shared][["address", "time"]].tolist()
        first[shared] = [key not in self.lineage.reported for key in keys]
        self.lineage.reported.update(keys)
        return first


def add_totals(totals: NDArray[np.void], more: NDArray[np.void]) -> None:
    totals[: len(more)].view(np.int64)[:] += more.view(np.int64)
