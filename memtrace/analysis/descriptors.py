"""The descriptors of one process, and who opened each.

Events name the opener. Whether a descriptor is open is for the kernel's own list to say.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from memtrace.analysis.events import EventKind, Events, Family
from memtrace.analysis.faults import NO_SITE

_STANDARD_STREAMS = 3
_COLUMNS = ("kind", "address", "size", "stack", "time", "thread")


class DescriptorEvent(IntEnum):
    """The twin of enum descriptor_event in bpf/descriptors.h."""

    OPENED = 1
    CLOSED = 2
    REPLACED = 3
    INHERITED = 4
    UNSHARED = 5


class Origin(Enum):
    CALL = auto()
    BEFORE = auto()  # inherited, or from before an attach or a loss
    UNSEEN = auto()


# An enum's members are slow to look up.
_OPENED, _CLOSED, _LOSS = map(int, (DescriptorEvent.OPENED, DescriptorEvent.CLOSED, EventKind.LOSS))
_CALL = Origin.CALL


@dataclass(slots=True)
class Held:
    number: int
    origin: Origin
    site: int = NO_SITE
    serial: int = 0
    time: int = 0
    thread: int = 0
    link: str = ""  # as /proc shows it; empty until it has been found there
    path: str = ""  # the same with a socket's address, once that was needed
    warned: bool = False


class DescriptorTable:
    def __init__(self, inherited: dict[int, str]) -> None:
        """`inherited` holds links by number."""
        self.held = {n: Held(n, Origin.BEFORE, link=link) for n, link in inherited.items()}
        self.lost_events = 0
        self.whole = True
        self._serial = 0
        self._changed: set[int] = set()
        self._threads_apart: set[int] = set()
        # A close is reported after the call, by when another thread may have got the number.
        self._closes_due = Counter(inherited.keys())

    def apply(self, events: Events) -> None:
        wanted = (events["family"] == Family.DESCRIPTOR) | (events["kind"] == EventKind.LOSS)
        columns = [events[name][wanted].tolist() for name in _COLUMNS]
        for kind, number, size, site, time, thread in zip(*columns, strict=True):
            if kind == _LOSS:  # any number may have changed hands
                self.lost_events += size
                self.whole = False
                self.held.clear()
                self._closes_due.clear()
            elif thread in self._threads_apart:
                continue
            elif kind == _CLOSED:
                self._close(number, size, thread)
            elif kind == _OPENED or kind == DescriptorEvent.REPLACED:
                self._serial += 1
                self._add(Held(number, _CALL, site, self._serial, time, thread), kind != _OPENED)
            elif kind == DescriptorEvent.INHERITED:
                self._add(Held(number, Origin.BEFORE))
            else:
                self._threads_apart.add(thread)

    def expect_list(self) -> dict[int, str]:
        """Call this before the kernel's list is read. Gives the links that are known already."""
        self._changed.clear()
        return {number: held.link for number, held in self.held.items()}

    def compare(self, links: dict[int, str], time: int) -> None:
        """Take the kernel's list, after the events that were written while it was being read."""
        for number in self.held.keys() - links.keys() - self._changed:
            del self.held[number]
        for number in sorted(links.keys() - self._changed):
            held = self.held.get(number)
            if held is None or _differ(held.link, links[number]):
                self._serial += 1
                origin = Origin.UNSEEN if self.whole else Origin.BEFORE
                self._add(Held(number, origin, NO_SITE, self._serial, time))
            self.held[number].link = links[number]

    def confirmed(self) -> list[Held]:
        """Those that the kernel's list has shown, other than 0 to 2, oldest first."""
        shown = (h for h in self.held.values() if h.link and h.number >= _STANDARD_STREAMS)
        return sorted(shown, key=lambda held: (held.time, held.serial))

    def _add(self, held: Held, replaces: bool = False) -> None:
        self._closes_due[held.number] += not (replaces and held.number in self.held)
        self.held[held.number] = held
        self._changed.add(held.number)

    def _close(self, first: int, last: int, thread: int) -> None:
        for number in [first] if first == last else [n for n in self.held if first <= n <= last]:
            self._changed.add(number)
            held, due = self.held.get(number), max(self._closes_due[number] - 1, 0)
            self._closes_due[number] = due
            if held and (not due or held.thread == thread):
                del self.held[number]


def _differ(before: str, now: str) -> bool:
    """Whether the number has surely changed hands. A file may just have been renamed."""
    return before not in ("", now) and not (before.startswith("/") and now.startswith("/"))
