"""One guarded address space: reads its ring, and acts on the notes in it."""

from collections.abc import Callable, Iterator

from memtrace.analysis.events import EventKind, Events
from memtrace.capture.guard import protocol
from memtrace.capture.guard.damage import find_damage
from memtrace.capture.guard.heap import GuardHeap
from memtrace.capture.guard.protocol import FAULT, GuardFault, NoteKind, Remark, entry_name
from memtrace.capture.guard.switchboard import Greeting
from memtrace.capture.image import Image
from memtrace.capture.ring.reader import Note, RingReader

_GAPS: dict[int, str] = {
    Remark.OWN_MALLOC: "it uses an allocator of its own, unknown to the guard; use --no-guard",
    Remark.UNGUARDED_SHELL: "it cleared its environment and ran a shell command without the guard",
}
_UNFENCED = "too many blocks were live to fence them all; the others had redzones only"


class Link:
    def __init__(self, image: Image, greeting: Greeting, waits_at_exit: bool) -> None:
        self.image = image
        self.exit: Note | None = None
        self._waits_at_exit = waits_at_exit
        self._heap = GuardHeap(image, greeting.state)
        # With a method of ours here, a cycle would keep the ring mapped long after the process.
        self._reader = RingReader(
            greeting.ring, lambda addresses, cut, tag: image.site(addresses, cut, entry_name(tag))
        )

    def read(self, on_process_note: Callable[[Note], None]) -> Iterator[Events]:
        if self._reader.damaged or (self.exit and self._waits_at_exit):
            return
        for item in self._reader.read():
            if not isinstance(item, Note):
                yield item
            elif item.kind == NoteKind.EXIT:
                self.exit = item
                if self._waits_at_exit:
                    return  # the guard waits until the ring is closed
            elif item.kind in (NoteKind.FORK, NoteKind.EXEC, NoteKind.EXEC_FAILED):
                on_process_note(item)
            else:
                self._take(item)
        if self._reader.damaged:
            self.image.faults.append(protocol.trampled(protocol.RING))
            self.image.gaps.append("it overwrote its ring, so later events are missing")

    def before_scan(self) -> None:
        state = self._heap.state()
        if state is None:
            self.image.gaps += ["it overwrote the guard's state"] * (not self.image.gaps)
            return
        self._heap.mark_ranges(state)
        if not self.exit:
            self.image.faults += find_damage(self._heap, state)

    def close(self) -> None:
        self._reader.ring.close()

    def _take(self, note: Note) -> None:
        if note.kind == NoteKind.FAULT and len(note.payload) == FAULT.size:
            fault = GuardFault(*FAULT.unpack(note.payload))._replace(occurrences=1)
            self.image.faults.append(fault.as_fault(self._reader.site))
        elif note.kind in (EventKind.LIBRARIES, NoteKind.UNLOADING):
            self.image.refresh_modules()
        elif note.kind == NoteKind.REMARK:
            remarks = self.image.gaps if note.first in _GAPS else self.image.notes
            remark = _GAPS.get(note.first, _UNFENCED)
            if remark not in remarks:
                remarks.append(remark)
