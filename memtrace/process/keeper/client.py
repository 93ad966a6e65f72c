"""memtrace's handle on the keeper."""

import math
import os
import select
import socket
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, cast

from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.keeper.departures import Departures
from memtrace.process.keeper.messages import (
    Channel,
    Executed,
    Gone,
    Hold,
    Notice,
    Reply,
    ThreadState,
)
from memtrace.process.keeper.server import Server
from memtrace.process.keeper.spawn import Command, Spawned

Result = TypeVar("Result")


class KeeperGoneError(MemtraceError):
    """Its end has released every thread."""


class Keeper:
    def __init__(
        self, patience: float = math.inf, overloaded: Callable[[], bool] | None = None
    ) -> None:
        """Fork the keeper. A launched program inherits the descriptors that are open now.

        A held thread goes on by itself after `patience` seconds. While `overloaded`, which runs
        in the keeper, is true, busy threads are held for the reader.
        """
        self.patience = patience
        self.departures = Departures()
        procfs.require_own_namespace()
        ours, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                ours.close()
                theirs.setblocking(False)
                Server(Channel(theirs), patience, overloaded, self.departures).run()
            finally:
                os._exit(0)
        theirs.close()
        self._channel = Channel(ours)
        self._notices: deque[Notice] = deque()
        self._replies: deque[Reply] = deque()

    @property
    def holds_for_ever(self) -> bool:
        return self.patience == math.inf

    def launch(self, command: Command) -> Spawned:
        """If it is traced, the program waits at its first instruction: an Executed notice."""
        return cast(Spawned, self._ask("launch", command))

    def attach(self, pid: int) -> None:
        self._ask("attach", pid)

    def is_traced(self, pid: int) -> bool:
        return bool(self._ask("is_traced", pid))

    def fate(self, pid: int) -> Literal["ended", "executed"] | None:
        """What a process has done that the notices taken so far do not tell."""
        is_exiting = self._ask("is_exiting", pid)
        coming = {type(notice) for notice in self._notices if notice.pid == pid}
        if is_exiting or Gone in coming:
            return "ended"
        return "executed" if Executed in coming else None

    def release(self, hold: Hold) -> None:
        self._order("release", hold)

    def expect_start_up_hold(self, pid: int) -> None:
        self._order("expect_start_up_hold", pid)

    def choose_anchor(self, pid: int, instead_of: int | None = None) -> int | None:
        """A live thread, whose exit brings an AnchorExiting notice.

        None if the process is exiting, or if exec has ended the image that `instead_of` was in.
        """
        return cast(int | None, self._ask("choose_anchor", pid, instead_of))

    def pause(self, pid: int, seconds: float) -> list[ThreadState] | None:
        """Stop every thread for at most `seconds`. None if they do not all stop in that time."""
        return cast(list[ThreadState] | None, self._ask("pause", pid, seconds))

    def resume(self, pid: int) -> bool:
        """End a pause. False if it had run out already."""
        return bool(self._ask("resume", pid))

    def call(
        self, pid: int, function: Callable[..., Result], *arguments: Any, seconds: float = 0.25
    ) -> Result:
        """Run function(thread_ids, *arguments) in the keeper, with the threads stopped.

        Raises TimeoutError if they do not all stop within `seconds`, ProcessLookupError if the
        process is gone, and whatever the function raises.
        """
        return cast(Result, self._ask("call", pid, seconds, function, *arguments))

    def let_go(self, pid: int, repeat_exec: bool = False) -> None:
        self._ask("let_go", pid, repeat_exec)

    def forward_signal(self, number: int) -> None:
        self._order("forward_signal", number)

    def notices(self, seconds: float, wake_on: tuple[int, ...] = ()) -> Iterator[Notice]:
        """Wait for a notice, a readable descriptor or the time to pass; yield what has come."""
        poller = select.poll()
        for descriptor in (self._channel.fileno(), *wake_on):
            poller.register(descriptor, select.POLLIN)
        if self._channel.fileno() in dict(poller.poll(0 if self._notices else seconds * 1000)):
            self._receive()
        while self._notices:
            yield self._notices.popleft()

    def close(self) -> None:
        """Returns once no thread is traced any more."""
        if self._channel.fileno() >= 0:
            self._channel.connection.shutdown(socket.SHUT_RDWR)  # forks of ours may hold a copy
            self._channel.connection.close()
            os.waitpid(self.pid, 0)

    def _order(self, name: str, *arguments: Any) -> None:
        self._channel.send((name, arguments, False))

    def _ask(self, name: str, *arguments: Any) -> Any:
        self._channel.send((name, arguments, True))
        while not self._replies:
            self._receive()
        reply = self._replies.popleft()
        if reply.error:
            raise reply.error
        return reply.value

    def _receive(self) -> None:
        try:
            messages = self._channel.receive()
        except EOFError:
            raise KeeperGoneError(
                "memtrace's helper process was killed; the program runs on untraced"
            ) from None
        for message in messages:
            if isinstance(message, Reply):
                self._replies.append(message)
            else:
                self._notices.append(message)
