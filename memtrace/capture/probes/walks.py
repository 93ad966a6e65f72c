"""Turns BPF's stack ids into sites, and finishes the walks for which it lacked a rule."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from memtrace.analysis.events import Events
from memtrace.analysis.faults import NO_SITE
from memtrace.binary.walk import Frame, Step, step
from memtrace.capture.image import Image
from memtrace.capture.probes.layout import PAGE_ADDRESS, RECORD_HEAD, STACK_FRAMES, RecordType
from memtrace.capture.probes.program import Program
from memtrace.capture.unwinding import rule_for
from memtrace.process.x86_64 import PAGE

_MOST_RECENT_WALKS = 4096


@dataclass
class StackIds:
    """What the ids of one process mean. A forked child starts out sharing `sites`."""

    image: Image
    seed: int
    sites: dict[int, int] = field(default_factory=dict)
    older: dict[int, int] = field(default_factory=dict)  # for events from before the last seed

    def site(self, stack_id: int) -> int:
        return self.sites.get(stack_id) or self.older.get(stack_id, NO_SITE)


class Walks:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._functions: dict[str, int] = {}
        self._function_names: list[str] = []
        self._pages: dict[int, dict[int, bytes]] = {}  # by the id that they were copied for
        self._finished: dict[int, int] = {}
        self._recent: dict[tuple[int, ...], list[int]] = {}  # whole walks, by where they began

    def function_number(self, name: str) -> int:
        if name not in self._functions:
            self._functions[name] = len(self._function_names)
            self._function_names.append(name)
        return self._functions[name]

    def read(self, ids_of: Callable[[int], StackIds | None]) -> None:
        # One call may write many events, which can fall into more than one batch.
        if len(self._finished) > 2 * _MOST_RECENT_WALKS:
            self._finished = dict(list(self._finished.items())[-_MOST_RECENT_WALKS:])
        if len(self._recent) > _MOST_RECENT_WALKS:
            self._recent.clear()
        for record in self._program.stacks.records():
            stack_id, kind, slot, function, count = RECORD_HEAD.unpack_from(record)
            body = record[RECORD_HEAD.size :]
            if kind == RecordType.PAGE:
                (address,) = PAGE_ADDRESS.unpack_from(body)
                self._pages.setdefault(stack_id, {})[address] = bytes(body[PAGE_ADDRESS.size :])
                continue
            pages = self._pages.pop(stack_id, {})
            if (ids := ids_of(slot)) is None:
                continue
            addresses = list(struct.unpack_from(f"{count}Q", body, STACK_FRAMES.size))
            name = self._function_names[function]
            if kind == RecordType.UNFINISHED_STACK:
                words = STACK_FRAMES.unpack_from(body)
                start = slot, *words[:2]
                cut = self._finish(ids, addresses, Frame(*words[:3]), Frame(*words[3:]), pages)
                if not cut:
                    self._recent[start] = addresses
                elif self._recent.get(start, [])[: len(addresses)] == addresses:
                    # A loop outran the room for copies. This is the same call at the same depth.
                    addresses, cut = self._recent[start], False
                self._finished[stack_id] = ids.image.site(addresses, cut, name)
            else:
                ids.sites[stack_id] = ids.image.site(addresses, kind == RecordType.CUT_STACK, name)

    def translate(self, ids: StackIds, events: Events) -> None:
        distinct, places = np.unique(events["stack"], return_inverse=True)
        sites = [
            self._finished.get(each, NO_SITE) if each & 1 else ids.site(each)
            for each in distinct.tolist()
        ]
        events["stack"] = np.array(sites, np.uint64)[places]

    def _finish(
        self,
        ids: StackIds,
        addresses: list[int],
        frame: Frame,
        hijacked: Frame,
        pages: dict[int, bytes],
    ) -> bool:
        """Extend `addresses`, teach BPF each rule on the way, and say whether the stack is cut."""
        read_word = _reader(ids.image, frame.sp, pages)
        while True:
            rule = rule_for(ids.image, frame.ip)
            self._program.install_rule(ids.seed, frame.ip, rule)
            outcome, frame = step(frame, rule, read_word)
            if outcome is not Step.MOVED or len(addresses) == self._program.depth:
                return outcome is not Step.ENDED
            if frame.sp == hijacked.sp:
                frame = frame._replace(ip=hijacked.ip)
            addresses.append(frame.ip)


def _reader(image: Image, sp: int, pages: dict[int, bytes]) -> Callable[[int], int | None]:
    def read_word(address: int) -> int | None:
        offset = address % PAGE
        if page := pages.get(address - offset):
            return int.from_bytes(page[offset : offset + 8], "little")
        # Beyond the copy, the stack itself will do if the thread has been held where it was.
        first = pages.get(sp - sp % PAGE, b"")[sp % PAGE :]
        held = first and image.memory.read(sp, len(first)) == first
        return image.memory.word(address) if held else None

    return read_word
