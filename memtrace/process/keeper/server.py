"""The keeper's loop, and the requests that memtrace can make of it."""

import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from memtrace.errors import MemtraceError
from memtrace.process import procfs, ptrace
from memtrace.process.keeper.departures import Departures
from memtrace.process.keeper.messages import Channel, Hold, Reply, ThreadState, Waiting
from memtrace.process.keeper.privileged import repeat_exec_untraced
from memtrace.process.keeper.spawn import Command, Spawned, spawn
from memtrace.process.keeper.stops import Process, Stops

_BRAKE_INTERVAL = 0.005
_TIME_TO_FINISH_A_CALL = 0.1
_LONGEST_SEIZURE = 2.0
_SAME_SIGNAL_WITHIN = 0.5


@contextmanager
def _dying_after(seconds: float) -> Iterator[None]:
    """For a call that the kernel restarts after any signal that is handled."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


class Server:
    def __init__(
        self,
        channel: Channel,
        patience: float,
        overloaded: Callable[[], bool] | None,
        departures: Departures,
    ) -> None:
        self._channel = channel
        self._stops = Stops(channel.send, patience, departures)
        self._overloaded = overloaded
        self._memtrace = os.getppid()
        self._program: int | None = None
        self._memtrace_is_stopped = False
        self._wakeups = -1

    def run(self) -> None:
        """Serve until memtrace is gone. Exiting then detaches every thread without waking it."""
        try:
            while True:
                self._wait(self._next_deadline() - time.monotonic(), for_requests=True)
                self._release_overdue()
                self._brake()
                self._mirror_job_control()
        except EOFError:
            self._stops.reader_is_away = True
            for pid in list(self._stops.processes):
                self.resume(pid)
            self.release(*self._stops.held.values())
            self._stops.serve_all()

    # Requests.

    def launch(self, command: Command) -> Spawned:
        spawned = spawn(command, self._stops.serve_all)
        self._program = spawned.pid
        if not self.is_traced(spawned.pid):
            self._stops.add(spawned.pid, spawned.pid)
        self._stand_apart()
        return spawned

    def attach(self, pid: int) -> None:
        self._stand_apart()
        seen: set[int] = set()
        # Threads that a seized thread starts are traced by themselves; look again for the rest.
        while fresh := set(procfs.threads(pid)) - seen:
            seen |= fresh
            for thread in fresh:
                self._seize(pid, thread)
        if pid not in self._stops.processes:
            raise MemtraceError(f"process {pid} has exited")

    def is_traced(self, pid: int) -> bool:
        return pid in self._stops.processes

    def is_exiting(self, pid: int) -> bool:
        self._stop_all(pid, _TIME_TO_FINISH_A_CALL)  # an exit or exec may be under way
        self.resume(pid)
        return pid in self._stops.processes and self._stops.processes[pid].exiting is not None

    def release(self, *holds: Hold) -> None:
        for hold in holds:
            self._stops.release(hold)

    def expect_start_up_hold(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            self._stops.expect_start_up_hold(pid)

    def choose_anchor(self, pid: int, instead_of: int | None) -> int | None:
        process = self._stops.processes.get(pid)
        if process is None or process.exiting or instead_of not in (None, process.anchor):
            return None
        self._stops.choose_anchor(process)
        return process.anchor

    def pause(self, pid: int, seconds: float) -> list[ThreadState] | None:
        process = self._stop_all(pid, seconds)
        with suppress(ProcessLookupError):
            if process:
                return [thread.state() for thread in process.threads.values()]
        self.resume(pid)
        return None

    def resume(self, pid: int) -> bool:
        process = self._stops.processes.get(pid)
        if process is None or process.paused_until is None:
            return False
        process.paused_until = None
        for thread in process.threads.values():
            self._stops.resume_if_free(thread)
        return True

    def call(self, pid: int, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if process := self._stop_all(pid, seconds):
                return function(list(process.threads), *arguments)
            process = self._stops.processes.get(pid)
            raise TimeoutError if process and process.exiting is None else ProcessLookupError
        finally:
            self._stops.serve_all()  # the function may leave a stop for us to learn from
            self.resume(pid)

    def let_go(self, pid: int, repeat_exec: bool) -> None:
        if process := self._stop_all(pid, 1.0):
            for thread in process.threads:
                with suppress(ProcessLookupError):
                    (repeat_exec_untraced if repeat_exec else ptrace.detach)(thread)
            self._stops.forget(process)
            if pid == self._program:  # still our child, whose status memtrace waits for
                self._stops.add(pid, pid)
        self.resume(pid)

    def forward_signal(self, number: int) -> None:
        """A signal that went to the whole process group has reached the program already."""
        process = self._stops.processes.get(self._program or 0)
        recently = time.monotonic() - _SAME_SIGNAL_WITHIN
        if process and process.signalled_at.pop(number, -math.inf) < recently:
            process.forwarded.add(number)
            os.kill(process.pid, number)

    # The loop.

    def _stand_apart(self) -> None:
        """Leave the terminal's signals, and hold nobody's pipes open."""
        if self._wakeups >= 0:
            return
        os.setsid()
        with suppress(OSError):
            Path("/proc/self/comm").write_text("memtrace")  # for whoever meets this tracer
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
            signal.signal(number, signal.SIG_IGN)
        null = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(null, standard)
        os.closerange(3, self._channel.fileno())
        os.closerange(self._channel.fileno() + 1, 1 << 30)
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        os.write(wake, b"!")  # for the stops that came before the handler

    def _seize(self, pid: int, thread: int) -> None:
        try:
            # It waits for an exec under way, which may wait for us to reap a thread seized earlier.
            with _dying_after(_LONGEST_SEIZURE):
                ptrace.seize(thread)
        except ProcessLookupError:
            return
        except PermissionError:
            status = procfs.status(thread)
            tracer = int(status.get("TracerPid", os.getpid()))
            if tracer == os.getpid() or "VmSize" not in status:
                return
            if tracer:
                name = procfs.status(tracer).get("Name", "")
                reason = f"process {tracer} ({name}) is tracing it; end that tracer first"
            else:
                reason = "ptrace is not permitted; run memtrace as root or with CAP_SYS_PTRACE"
            raise MemtraceError(f"cannot attach to process {pid}: {reason}") from None
        self._stops.add(pid, thread)

    def _wait(self, seconds: float, for_requests: bool) -> None:
        poller = select.poll()
        wanted = select.POLLIN * for_requests | select.POLLOUT * bool(self._channel.unsent)
        poller.register(self._channel, wanted)
        if self._wakeups >= 0:
            poller.register(self._wakeups, select.POLLIN)
        ready = dict(poller.poll(max(0, min(seconds, 3600)) * 1000))
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        self._stops.serve_all()
        self._channel.flush()
        if for_requests and ready.get(self._channel.fileno(), 0) & ~select.POLLOUT:
            for name, arguments, wants_reply in self._channel.receive():
                self._stops.reader_is_away = False
                self._serve(name, arguments, wants_reply)

    def _serve(self, name: str, arguments: tuple[Any, ...], wants_reply: bool) -> None:
        try:
            reply = Reply(getattr(self, name)(*arguments))
        except Exception as error:
            reply = Reply(None, error)
        if wants_reply:
            self._channel.send(reply)

    def _stop_all(self, pid: int, seconds: float) -> Process | None:
        process = self._stops.processes.get(pid)
        if process is None:
            return None
        process.paused_until = deadline = time.monotonic() + seconds
        for thread in process.threads.values():
            if thread.stop == "running":
                with suppress(ProcessLookupError):
                    ptrace.interrupt(thread.id)
        while self._stops.processes.get(pid) is process and process.exiting is None:
            if all(thread.stop != "running" for thread in process.threads.values()):
                return process
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._wait(left, for_requests=False)
        return None

    def _next_deadline(self) -> float:
        pauses = (process.paused_until or math.inf for process in self._stops.processes.values())
        brake = time.monotonic() + _BRAKE_INTERVAL if self._overloaded else math.inf
        holds = (hold.deadline for hold in self._stops.held.values())
        return min(brake, self._stops.newborns.deadline, *pauses, *holds)

    def _release_overdue(self) -> None:
        now = time.monotonic()
        if overdue := [hold for hold in self._stops.held.values() if hold.deadline <= now]:
            self._stops.reader_is_away = True
            self.release(*overdue)
        for pid, process in self._stops.processes.items():
            if (process.paused_until or math.inf) <= now:
                self.resume(pid)

    def _brake(self) -> None:
        """Stop the busy threads that block the hold signal, before they fill the ring."""
        if not self._overloaded or not self._overloaded():
            return
        for thread in self._stops.threads.values():
            free = thread.stop == "running" and thread.id not in self._stops.held
            if free and procfs.status(thread.id).get("State", "").startswith("R"):
                with suppress(ProcessLookupError):
                    ptrace.interrupt(thread.id)
                    self._channel.send(Waiting(thread.process.pid, self._stops.hold(thread.id)))

    def _mirror_job_control(self) -> None:
        """The shell watches memtrace, so memtrace stops and continues with the program."""
        program = self._stops.processes.get(self._program or 0)
        stopped = program is not None and program.job_stopped
        if stopped != self._memtrace_is_stopped and os.getppid() == self._memtrace:
            self._memtrace_is_stopped = stopped
            os.kill(self._memtrace, signal.SIGSTOP if stopped else signal.SIGCONT)
