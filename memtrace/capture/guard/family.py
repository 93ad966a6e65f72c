"""Without ptrace, what the guards say is all that is known of a program's children."""

from collections import Counter
from collections.abc import Iterator

from memtrace.capture.guard.protocol import NoteKind
from memtrace.capture.guard.switchboard import Greeting
from memtrace.capture.ring.reader import Note
from memtrace.process import procfs

SILENT = "the guard did not start in it: it is static or setuid, or could not reach memtrace"


class Family:
    """Compares the forks and execs that were announced with the guards that then reported."""

    def __init__(self) -> None:
        self._unheard_forks: Counter[int] = Counter()  # by parent
        self._expected: dict[int, tuple[int, str]] = {}  # by pid: since when, and which program
        self._started: dict[int, int] = {}
        self._announced: set[int] = set()

    def hear_note(self, pid: int, note: Note) -> None:
        if note.kind == NoteKind.FORK:
            self._unheard_forks[pid] += 1
        elif note.kind == NoteKind.EXEC_FAILED:
            self._expected.pop(note.first, None)
        elif note.second > self._started.get(note.first, 0):
            self._announced.add(note.first)
            program = note.second, procfs.text(note.payload)
            self._expected[note.first] = max(program, self._expected.get(note.first, program))

    def hear_greeting(self, greeting: Greeting) -> None:
        if greeting.parent:
            self._unheard_forks[greeting.parent] -= 1
            return
        self._started[greeting.pid] = greeting.started
        if greeting.started >= self._expected.get(greeting.pid, (0, ""))[0]:
            self._expected.pop(greeting.pid, None)

    def awaits_child_of(self, pid: int) -> bool:
        return self._unheard_forks[pid] > 0

    def take_announced(self) -> set[int]:
        """The processes that have set out to run a program since the last call."""
        announced, self._announced = self._announced, set()
        return announced

    def gaps(self) -> Iterator[str]:
        for pid, (_, program) in self._expected.items():
            yield f"{program} (pid {pid}) was not checked: {SILENT}"
        for pid, count in (+self._unheard_forks).items():
            yield f"{count} of the children that pid {pid} forked could not be followed"
