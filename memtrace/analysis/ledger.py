"""All the blocks of one address space, in a table for each layer of allocator."""

from collections.abc import Callable

import numpy as np

from memtrace.analysis.events import Events, Family
from memtrace.analysis.faults import Fault
from memtrace.analysis.reachability import Blocks
from memtrace.analysis.regions import Regions
from memtrace.analysis.table import BlockTable


class Ledger:
    def __init__(self, whole: bool, is_judged: Callable[[int], bool] | None) -> None:
        self.heap = BlockTable(whole, is_judged)
        # A pool's first block may have the address of the block that it was carved from.
        self.layers: dict[Family, BlockTable] = {}
        self._regions = Regions()
        self._is_judged = is_judged

    @property
    def tables(self) -> list[BlockTable]:
        return [self.heap, *self.layers.values()]

    @property
    def live_bytes(self) -> int:
        return sum(table.live_bytes for table in self.tables)

    def apply(self, events: Events, site_count: int) -> None:
        lost = self.heap.lost_events
        others = self.heap.apply(events, site_count)
        if self.heap.lost_events != lost:
            self._forget_layers()
        elif others:
            self._apply_to(Family.POOL, events[events["family"] == Family.POOL], site_count)
            mapped = self._regions.apply(events[events["family"] == Family.MAPPING])
            self._apply_to(Family.MAPPING, mapped, site_count)

    def copy_for_child(self) -> "Ledger":
        child = Ledger(False, self._is_judged)
        child.heap = self.heap.copy_for_child()
        return child

    def take_faults(self) -> list[Fault]:
        faults = [fault for table in self.tables for fault in table.faults]
        for table in self.tables:
            table.faults.clear()
        return faults

    def live_blocks(self) -> Blocks:
        """In address order and apart: a block that others were carved from is left out."""
        if not self.layers:
            return self.heap.live_blocks()
        layers = [table.live_blocks() for table in self.tables]
        blocks = np.concatenate(layers)
        blocks = blocks[np.lexsort((blocks["time"], blocks["address"]))]
        is_outer = blocks["address"][:-1] + blocks["size"][:-1] > blocks["address"][1:]
        return blocks[~np.append(is_outer, False)] if len(blocks) else blocks

    def _apply_to(self, layer: Family, events: Events, site_count: int) -> None:
        if len(events):
            if layer not in self.layers:
                judge = self._is_judged if layer is Family.POOL else None
                self.layers[layer] = BlockTable(False, judge)
            events["family"] = Family.MALLOC
            self.layers[layer].apply(events, site_count)

    def _forget_layers(self) -> None:
        self._regions = Regions()
        for table in self.layers.values():
            table.forget()
