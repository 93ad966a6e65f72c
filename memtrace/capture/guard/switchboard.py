"""Takes the rings that guarded processes hand over (guard/link.c). Cheap to import."""

import io
import os
import select
import signal
import socket
import struct
import threading
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from memtrace.capture.ring.layout import INCLUDERS_WORD, Ring

_GREETING = struct.Struct("32s3Q")
_BEAT_EVERY_MS = 200
_MOST_SILENT_CONNECTIONS = 64


class Greeting(NamedTuple):
    pid: int
    ring: Ring
    memory: io.FileIO | None  # closes with the last reference
    state: int  # the address of the guard's own data
    started: int  # when the program was, in nanoseconds of CLOCK_MONOTONIC
    parent: int  # after a fork; 0 after exec


class Switchboard:
    """Its thread shows every guard that memtrace is alive, however busy the main thread is."""

    def __init__(self) -> None:
        # Anyone can see the socket's name, but only the program's user its environment.
        name, self._secret = b"memtrace" + os.urandom(12).hex().encode(), os.urandom(16).hex()
        self.address = name + self._secret.encode()
        self._guards_wait = True
        self.doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(b"\0" + name)
        self._listener.listen(socket.SOMAXCONN)
        self._silent: list[socket.socket] = []
        self._greetings: list[Greeting] = []
        self._rings: WeakSet[Ring] = WeakSet()
        self._lock = threading.Lock()
        self._closed = False
        # Signals are for the main thread to take.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        threading.Thread(target=self._serve, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def greetings(self) -> list[Greeting]:
        """All that were sent before this call, and not returned before."""
        with self._lock:
            self._answer()
            with suppress(BlockingIOError):
                os.eventfd_read(self.doorbell)
            greetings, self._greetings = self._greetings, []
        return greetings

    def end_waiting(self, greeting: Greeting) -> None:
        """From now on ptrace stops each process at exec and exit, so no guard need wait there."""
        self._guards_wait = False
        greeting.ring.words[INCLUDERS_WORD] = True

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for connection in (self._listener, *self._silent):
                connection.close()
            for ring in self._rings:
                ring.close()
            os.close(self.doorbell)

    def _serve(self) -> None:
        while True:
            poller = select.poll()
            with self._lock:
                if self._closed:
                    return
                self._answer()
                for ring in self._rings:
                    ring.beat()
                for connection in (self._listener, *self._silent):
                    poller.register(connection, select.POLLIN)
            poller.poll(_BEAT_EVERY_MS)

    def _answer(self) -> None:
        with suppress(OSError):
            while True:
                self._silent = [each for each in self._silent if not self._hear(each)]
                while len(self._silent) > _MOST_SILENT_CONNECTIONS:
                    self._silent.pop(0).close()
                self._silent.append(self._listener.accept()[0])
                self._silent[-1].setblocking(False)

    def _hear(self, connection: socket.socket) -> bool:
        """Returns whether the connection is done with."""
        descriptors: list[int] = []
        try:
            data, descriptors, _, _ = socket.recv_fds(connection, _GREETING.size, 2)
            secret, *facts = _GREETING.unpack(data)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if secret == self._secret.encode() and descriptors:
                ring = Ring(descriptors[0])
                memory = io.FileIO(descriptors.pop()) if descriptors[1:] else None
                self._admit(Greeting(struct.unpack("3i", peer)[0], ring, memory, *facts))
        except BlockingIOError:
            return False
        except (OSError, ValueError, struct.error):
            pass  # a process that is missed shows as a gap
        for descriptor in descriptors:
            os.close(descriptor)
        connection.close()
        return True

    def _admit(self, greeting: Greeting) -> None:
        greeting.ring.words[INCLUDERS_WORD] = not self._guards_wait
        self._rings.add(greeting.ring)
        self._greetings.append(greeting)
        os.eventfd_write(self.doorbell, 1)
