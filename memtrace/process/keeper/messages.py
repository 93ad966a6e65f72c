"""What the keeper tells memtrace, and the channel between the two."""

import pickle
import signal
import socket
import time
from contextlib import suppress
from typing import Any, NamedTuple

from memtrace.process.x86_64 import Registers

# BPF cannot block, so it sends this signal to hold a thread. The keeper swallows it; should the
# keeper be gone, the default action is to ignore it.
HOLD_SIGNAL = signal.SIGURG
SI_KERNEL = 0x80  # the si_code of a signal that no process sent


class Hold(NamedTuple):
    """Threads that stay stopped until memtrace releases them, or until the deadline."""

    threads: tuple[int, ...]
    deadline: float
    number: int = 0  # tells it from a later hold on the same thread id

    @property
    def in_force(self) -> bool:
        return time.monotonic() < self.deadline


class ThreadState(NamedTuple):
    thread: int
    registers: Registers
    vector_registers: bytes


class Forked(NamedTuple):
    pid: int  # 0 if the parent was killed before it could tell
    hold: Hold
    child: int
    shares_memory: bool  # vfork, posix_spawn
    alone: bool  # no other thread could change the parent's heap meanwhile


class Executed(NamedTuple):
    pid: int
    hold: Hold


class Waiting(NamedTuple):
    """Threads wait for the reader to catch up."""

    pid: int
    hold: Hold


class AnchorExiting(NamedTuple):
    """The thread that memtrace asked to hear of is exiting, and the process lives on."""

    pid: int
    hold: Hold


class Exiting(NamedTuple):
    """The last thread is about to drop the address space."""

    pid: int
    hold: Hold
    status: int
    crashed: bool
    threads: list[ThreadState]  # the exiting thread first


class Gone(NamedTuple):
    pid: int
    status: int
    crashed: bool


class Reply(NamedTuple):
    value: Any
    error: BaseException | None = None


Notice = Forked | Executed | Waiting | AnchorExiting | Exiting | Gone


class Channel:
    """Pickled messages between two processes that trust each other."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unsent = bytearray()
        self._unread = bytearray()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        self.unsent += len(data).to_bytes(4) + data
        self.flush()

    def flush(self) -> None:
        # A dead peer shows at the next receive.
        with suppress(BlockingIOError, ConnectionError):
            while self.unsent:
                del self.unsent[: self.connection.send(self.unsent)]

    def receive(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError when the peer is gone."""
        try:
            data = self.connection.recv(1 << 18)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._unread += data
        messages = []
        while len(self._unread) >= (end := 4 + int.from_bytes(self._unread[:4])):
            messages.append(pickle.loads(self._unread[4:end]))
            del self._unread[:end]
        return messages
