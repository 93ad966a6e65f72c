"""The guard as a source of events for a launched program."""

from collections.abc import Iterator
from functools import partial

from memtrace.analysis.events import Events
from memtrace.capture.guard.family import SILENT, Family
from memtrace.capture.guard.launch import GuardLaunch
from memtrace.capture.guard.link import Link
from memtrace.capture.guard.switchboard import Greeting
from memtrace.capture.image import Image
from memtrace.capture.source import Source, UntraceableError

UNCHECKED_WITHOUT_FENCES: tuple[str, ...] = (
    "reads out of bounds or after free (--fence finds those)",
)


class GuardSource(Source):
    name = "guard"
    judges_frees = False
    sees_descriptors = True
    drain_when_idle = 0.005
    drain_when_busy = 0.002

    def __init__(self, launch: GuardLaunch, has_stops: bool) -> None:
        """`has_stops`: ptrace shows every fork, exec and exit. Otherwise only the guards do."""
        self.unchecked = () if launch.settings.fences else UNCHECKED_WITHOUT_FENCES
        self.links: dict[int, Link] = {}
        self.family = Family()
        self._switchboard = launch.switchboard
        self._has_stops = has_stops
        self._unlinked: dict[int, Image] = {}

    @property
    def wake_on(self) -> tuple[int, ...]:
        return (self._switchboard.doorbell,)

    def begin(self, image: Image) -> None:
        program = image.executable
        if image.origin == "exec" and program and not image.loader and not program.elf.soname:
            raise UntraceableError("it is statically linked, so it cannot load the guard")
        self._unlinked[image.pid] = image

    def link(self, greeting: Greeting) -> None:
        """Gives a ring to the image that has begun for its process, if there is one."""
        image = self._unlinked.pop(greeting.pid, None)
        if image is None:
            greeting.ring.close()
            return
        self.links[image.pid] = Link(image, greeting, waits_at_exit=not self._has_stops)
        if self._has_stops:
            self._switchboard.end_waiting(greeting)

    def greetings(self) -> list[Greeting]:
        return self._switchboard.greetings()

    def drain(self) -> Iterator[tuple[Image, Events]]:
        for greeting in self.greetings() if self._has_stops else ():
            self.link(greeting)
        for pid, link in list(self.links.items()):
            hear = (lambda _: None) if self._has_stops else partial(self.family.hear_note, pid)
            for events in link.read(hear):
                yield link.image, events

    def before_scan(self, image: Image) -> None:
        if link := self.links.get(image.pid):
            link.before_scan()

    def end(self, image: Image, running: bool) -> None:
        if link := self.links.pop(image.pid, None):
            link.close()
        # A child that a plain system call made starts its guard only if it uses the heap.
        elif self._unlinked.pop(image.pid, None) and (image.origin != "fork" or running):
            image.gaps.append(SILENT)

    def close(self) -> None:
        self._switchboard.close()
