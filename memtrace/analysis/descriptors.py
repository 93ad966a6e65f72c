"""The descriptors of one process, and who opened each.

Events name the opener. Whether a descriptor is open is for the kernel's own list to say.
"""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from memtrace.analysis.events import EventKind, Events, Family
from memtrace.analysis.faults import NO_SITE

_STANDARD_STREAMS = 3


class DescriptorEvent(IntEnum):
    """The twin of enum descriptor_event in bpf/descriptors.h."""

    OPENED = 1
    CLOSED = 2
    REPLACED = 3
    INHERITED = 4
    UNLISTED = 5


class Origin(Enum):
    CALL = auto()
    BEFORE = auto()  # inherited, or from before an attach or a loss
    UNSEEN = auto()


@dataclass(slots=True)
class Held:
    number: int
    origin: Origin
    site: int = NO_SITE
    serial: int = 0
    time: int = 0
    # A close is reported after the call, by when another thread may have got the number.
    closes_due: int = 0
    over_inherited: bool = False  # its number was not seen to be given up by an inherited one
    link: str = ""  # as /proc shows it; empty until it has been found there
    path: str = ""  # the same with a socket's address, once that was needed
    warned: bool = False


class DescriptorTable:
    def __init__(self, inherited: dict[int, str]) -> None:
        """`inherited` holds links by number."""
        self.held = {n: Held(n, Origin.BEFORE, link=link) for n, link in inherited.items()}
        self.lost_events = 0
        self.whole = True
        self._inherited = inherited
        self._serial = 0
        self._changed: set[int] = set()

    def apply(self, events: Events) -> None:
        wanted = (events["family"] == Family.DESCRIPTOR) | (events["kind"] == EventKind.LOSS)
        columns = (events[name][wanted] for name in ("kind", "address", "size", "stack", "time"))
        opened, closed = DescriptorEvent.OPENED.value, DescriptorEvent.CLOSED.value
        for kind, number, size, site, time in zip(*(c.tolist() for c in columns), strict=True):
            if kind == closed:
                self._close(number, size)
            elif kind == opened or kind == DescriptorEvent.REPLACED:
                self._open(number, site, time, replaces=kind != opened)
            elif kind == DescriptorEvent.INHERITED:
                self.held[number] = Held(number, Origin.BEFORE)
            else:  # any number may have changed hands
                self.lost_events += size
                self.whole = False
                self.held.clear()

    def expect_list(self) -> dict[int, str]:
        """Call this before the kernel's list is read. Gives the links that are known already."""
        self._changed.clear()
        return {number: held.link for number, held in self.held.items()}

    def compare(self, links: dict[int, str], time: int) -> None:
        """Take the kernel's list, after the events that were written while it was being read."""
        for number in self.held.keys() - links.keys() - self._changed:
            del self.held[number]
        for number in links.keys() - self._changed:
            link, held = links[number], self.held.get(number)
            # A thread with a table of its own reports calls that leave the process's as it is.
            if (not held or held.over_inherited) and self._inherited.get(number) == link:
                held = Held(number, Origin.BEFORE)
            elif not held and not self.whole:
                held = Held(number, Origin.BEFORE)
            elif not held:
                self._serial += 1
                held = Held(number, Origin.UNSEEN, NO_SITE, self._serial, time)
            held.link = link
            self.held[number] = held

    def confirmed(self) -> list[Held]:
        """Those that the kernel's list has shown, other than 0 to 2, oldest first."""
        shown = (h for h in self.held.values() if h.link and h.number >= _STANDARD_STREAMS)
        return sorted(shown, key=lambda held: (held.time, held.serial))

    def _open(self, number: int, site: int, time: int, replaces: bool) -> None:
        self._serial += 1
        held = Held(number, Origin.CALL, site, self._serial, time)
        if before := self.held.get(number):
            held.closes_due = before.closes_due + (not replaces)
            held.over_inherited = not replaces and before.origin is Origin.BEFORE
        self.held[number] = held
        self._changed.add(number)

    def _close(self, first: int, last: int) -> None:
        for number in [first] if first == last else [n for n in self.held if first <= n <= last]:
            self._changed.add(number)
            held = self.held.get(number)
            if held and held.closes_due:
                held.closes_due -= 1
            elif held:
                del self.held[number]
