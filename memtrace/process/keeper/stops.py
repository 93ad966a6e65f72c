"""The traced threads, and what to do at each of their stops."""

import itertools
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from memtrace.process import procfs, ptrace
from memtrace.process.keeper.departures import Departures
from memtrace.process.keeper.messages import (
    HOLD_SIGNAL,
    SI_KERNEL,
    AnchorExiting,
    Executed,
    Exiting,
    Forked,
    Gone,
    Hold,
    Notice,
    ThreadState,
    Waiting,
)
from memtrace.process.keeper.newborns import Newborns
from memtrace.process.keeper.restart import Restarter
from memtrace.process.ptrace import Event
from memtrace.process.x86_64 import CODE_SEGMENT_64, Registers, Syscall

_CLONE_VM = 0x100
_CLONE_THREAD = 0x10000
# Without reaping: a signal whose stop was reaped is lost if the keeper is killed.
_LOOK = os.WEXITED | os.WNOHANG | os.WNOWAIT | ptrace.WAIT_ALL
_HOLD_BIT = 1 << HOLD_SIGNAL - 1
# A process that is exiting has finished its work, so its scan may take longer than a pause.
_EXIT_PATIENCE = 30.0


@dataclass(eq=False)
class Process:
    pid: int
    threads: dict[int, "Thread"] = field(default_factory=dict)  # those that have not exited
    unreaped: set[int] = field(default_factory=set)
    paused_until: float | None = None
    job_stopped: bool = False
    signalled_at: dict[int, float] = field(default_factory=dict)
    forwarded: set[int] = field(default_factory=set)  # signals of ours that are on their way
    last_states: list[ThreadState] = field(default_factory=list)  # of threads that exit killed
    exiting: "Thread | None" = None
    anchor: int | None = None


@dataclass(eq=False)
class Thread:
    id: int
    process: Process
    restarter: Restarter
    stop: Literal["running", "stopped", "job-stopped"] = "running"
    hold_signal_unblocked: bool = False
    # A thread that is killed just as we resume it from one stop runs past its exit stop.
    resumed_with: ThreadState | None = None
    ends_anchor: int | None = None  # when it is resumed, from its exit or its exec

    def state(self) -> ThreadState:
        return ThreadState(self.id, ptrace.registers(self.id), ptrace.vector_registers(self.id))


class Stops:
    def __init__(
        self, tell: Callable[[Notice], None], patience: float, departures: Departures
    ) -> None:
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.held: dict[int, Hold] = {}  # the latest, by thread
        self.reader_is_away = False  # then nothing is held, until it is heard from again
        self.newborns = Newborns()
        self._tell = tell
        self._patience = patience
        self._departures = departures
        self._hold_numbers = itertools.count(1)

    def add(self, pid: int, thread_id: int) -> Thread:
        process = self.processes.setdefault(pid, Process(pid))
        thread = Thread(thread_id, process, Restarter(thread_id))
        self.threads[thread_id] = process.threads[thread_id] = thread
        process.unreaped.add(thread_id)
        return thread

    def serve_all(self) -> None:
        # A storm of signals must not keep requests and deadlines waiting.
        if all(self._serve_one() for _ in range(4 * len(self.threads) + 64)):
            signal.raise_signal(signal.SIGCHLD)  # come back for the rest
        else:
            for orphan in self.newborns.orphans():
                self._add_child(Forked(0, Hold((), 0), orphan, False, False))
        for process in self.processes.values():
            if process.exiting and process.last_states:
                self._tell_if_exiting(process)

    def _serve_one(self) -> bool:
        try:
            report = os.waitid(os.P_ALL, 0, _LOOK)
        except ChildProcessError:
            return False
        if report is None:
            return False
        thread_id = report.si_pid
        with suppress(ProcessLookupError, ChildProcessError):
            is_signal = report.si_code == os.CLD_TRAPPED and report.si_status < 1 << 8
            if is_signal and not self._is_hold_signal(thread_id, report.si_status):
                self._pass_on(thread_id, report.si_status)
                return True
            reaped, status = os.waitpid(thread_id, os.WNOHANG | ptrace.WAIT_ALL)
            if reaped:
                self._dispatch(thread_id, status)
        return True

    def hold(self, *threads: int, patience: float = 0) -> Hold:
        deadline = time.monotonic() + max(patience, self._patience)
        if self.reader_is_away:
            return Hold((), 0)
        hold = Hold(threads, deadline, next(self._hold_numbers))
        self.held |= dict.fromkeys(threads, hold)
        return hold

    def release(self, hold: Hold) -> None:
        # Another thread's exec or exit kills a held one, and its id may be held anew by now.
        for thread_id in hold.threads:
            if self.held.get(thread_id) == hold:
                del self.held[thread_id]
                if thread := self.threads.get(thread_id):
                    self.resume_if_free(thread)

    def resume_if_free(self, thread: Thread) -> None:
        paused = thread.process.paused_until is not None and thread.id in thread.process.threads
        if thread.stop == "running" or thread.id in self.held or paused:
            return
        if thread.ends_anchor and thread.process.exiting is None:
            self._departures.add(thread.ends_anchor)
        thread.ends_anchor = None
        with suppress(ProcessLookupError):
            thread.resumed_with = thread.state()
            (ptrace.listen if thread.stop == "job-stopped" else ptrace.resume)(thread.id)
        thread.stop = "running"

    def choose_anchor(self, process: Process) -> None:
        threads = process.threads
        process.anchor = process.pid if process.pid in threads else min(threads, default=None)
        if process.anchor:
            threads[process.anchor].ends_anchor = None
            self._departures.discard(process.anchor)

    def forget(self, process: Process) -> None:
        for thread_id in process.unreaped:
            self.threads.pop(thread_id, None)
            self.held.pop(thread_id, None)
        del self.processes[process.pid]

    def _is_hold_signal(self, thread_id: int, number: int) -> bool:
        if number != HOLD_SIGNAL or ptrace.signal_code(thread_id) != SI_KERNEL:
            return False
        # The kernel also sends it for urgent socket data, to a program with a handler. BPF's
        # arrives on the way out of a probe, never in a system call.
        handled = int(procfs.status(thread_id).get("SigCgt", "0"), 16) & _HOLD_BIT
        return not handled or ptrace.registers(thread_id).orig_rax == Syscall.NONE

    def _pass_on(self, thread_id: int, number: int) -> None:
        if thread := self.threads.get(thread_id):
            if number not in thread.process.forwarded:
                thread.process.signalled_at[number] = time.monotonic()
            thread.process.forwarded.discard(number)
            thread.restarter.restart_interrupted_call()  # even an ignored signal wakes a tracee
            thread.resumed_with = thread.state()
            if thread.process.paused_until is not None or thread_id in self.held:
                ptrace.interrupt(thread_id)  # any stop cancels an earlier request
        ptrace.resume(thread_id, number)

    def _dispatch(self, thread_id: int, status: int) -> None:
        event = status >> 16
        if event == Event.EXEC:
            self._replace_threads(thread_id)
        thread = self.threads.get(thread_id) or self._meet(thread_id, status)
        if thread is None:
            return
        if not os.WIFSTOPPED(status):
            self._on_death(thread, status)
            return
        thread.stop = "stopped"
        try:
            if event == Event.STOP:
                self._on_stop(thread, os.WSTOPSIG(status))
            elif event == Event.EXEC:
                self._on_exec(thread)
            elif event == Event.EXIT:
                self._on_exit(thread)
            elif event:
                self._on_clone(thread)
            else:
                self._on_hold_signal(thread)
        finally:
            self.resume_if_free(thread)

    def _meet(self, thread_id: int, status: int) -> Thread | None:
        """Its parent has not reported it yet, and may never."""
        self.newborns.take(thread_id)
        if os.WIFSTOPPED(status):
            if (pid := int(procfs.status(thread_id).get("Tgid", thread_id))) != thread_id:
                return self.add(pid, thread_id)
            self.newborns.add(thread_id, status)
        return None

    def _on_stop(self, thread: Thread, number: int) -> None:
        thread.process.job_stopped = number != signal.SIGTRAP
        if thread.process.job_stopped:
            thread.stop = "job-stopped"
        thread.restarter.restart_interrupted_call()

    def _on_hold_signal(self, thread: Thread) -> None:
        if thread.hold_signal_unblocked:  # the loader has mapped the libraries; none has run
            thread.hold_signal_unblocked = False
            ptrace.set_signal_mask(thread.id, ptrace.signal_mask(thread.id) | _HOLD_BIT)
        thread.restarter.restart_interrupted_call()
        self._tell(Waiting(thread.process.pid, self.hold(thread.id)))

    def expect_start_up_hold(self, thread_id: int) -> None:
        """Let the loader's hold through, in a program that was started with signals blocked."""
        mask = ptrace.signal_mask(thread_id)
        if mask & _HOLD_BIT:
            ptrace.set_signal_mask(thread_id, mask & ~_HOLD_BIT)
            self.threads[thread_id].hold_signal_unblocked = True

    def _on_clone(self, parent: Thread) -> None:
        child_id = ptrace.event_message(parent.id)
        flags = _clone_flags(parent.id, ptrace.registers(parent.id))
        pid = parent.process.pid
        # A parent that was killed just now is at its exit stop, whose message is no child.
        if ptrace.signal_code(parent.id) >> 8 == Event.EXIT or child_id in self.threads:
            return
        os.waitid(os.P_PID, child_id, _LOOK)  # raises if it has come and gone already
        if flags & _CLONE_THREAD:
            self.add(pid, child_id)
        else:
            alone = len(parent.process.threads) == 1
            # The parent waits only where the child's table is to be a copy of its own.
            copies = alone and not flags & _CLONE_VM
            hold = self.hold(child_id, *[parent.id] * copies)
            self._add_child(Forked(pid, hold, child_id, bool(flags & _CLONE_VM), alone))

    def _add_child(self, notice: Forked) -> None:
        self.add(notice.child, notice.child)
        self._tell(notice)
        if (first_stop := self.newborns.take(notice.child)) is not None:
            with suppress(ProcessLookupError):
                self._dispatch(notice.child, first_stop)

    def _replace_threads(self, pid: int) -> None:
        """exec leaves one thread, which takes over the pid."""
        if process := self.processes.get(pid):
            self.forget(process)
        self.add(pid, pid).ends_anchor = process.anchor if process else None

    def _on_exec(self, thread: Thread) -> None:
        self._tell(Executed(thread.id, self.hold(thread.id)))

    def _on_exit(self, thread: Thread) -> None:
        process = thread.process
        process.job_stopped = False
        process.threads.pop(thread.id, None)
        self.held.pop(thread.id, None)
        state = thread.state()
        call = state.registers.orig_rax
        is_last = not process.threads
        # Others must go on at once: exec, for one, waits for the threads that it has killed.
        if process.exiting is None and (call == Syscall.EXIT_GROUP or is_last):
            process.exiting = thread
            process.last_states.insert(0, state)
            self.hold(thread.id, patience=_EXIT_PATIENCE)
        elif call != Syscall.EXIT:
            process.last_states.append(state)
        elif thread.id == process.anchor and process.exiting is None:
            thread.ends_anchor = thread.id
            self._tell(AnchorExiting(process.pid, self.hold(thread.id)))

    def _tell_if_exiting(self, process: Process) -> None:
        # A main thread that is killed on its way out skips its stop, and its end is reported last.
        if process.threads.keys() == {process.pid} and "VmSize" not in procfs.status(process.pid):
            self._note_unseen_exit(process.threads[process.pid])
        if process.threads or process.exiting is None:
            return
        states, process.last_states = process.last_states, []
        with suppress(ProcessLookupError):
            status, crashed = _outcome(ptrace.event_message(process.exiting.id))
            # One that was killed gets no scan, and whoever killed it is waiting.
            hold = self.hold(process.exiting.id, patience=0 if crashed else _EXIT_PATIENCE)
            self._tell(Exiting(process.pid, hold, status, crashed, states))

    @staticmethod
    def _note_unseen_exit(thread: Thread) -> None:
        if thread.process.threads.pop(thread.id, None) and thread.resumed_with:
            thread.process.last_states.append(thread.resumed_with)

    def _on_death(self, thread: Thread, status: int) -> None:
        process = thread.process
        del self.threads[thread.id]
        self.held.pop(thread.id, None)
        self._note_unseen_exit(thread)
        process.unreaped.discard(thread.id)
        if not process.unreaped:
            self.forget(process)
            self._tell(Gone(process.pid, *_outcome(status)))


def _outcome(status: int) -> tuple[int, bool]:
    """The exit status as a shell gives it, and whether a signal caused it."""
    code = os.waitstatus_to_exitcode(status)
    return (128 - code, True) if code < 0 else (code, False)


def _clone_flags(thread: int, registers: Registers) -> int:
    if registers.cs != CODE_SEGMENT_64 or registers.orig_rax == Syscall.FORK:
        return 0
    if registers.orig_rax == Syscall.VFORK:
        return _CLONE_VM
    if registers.orig_rax == Syscall.CLONE3:
        return ptrace.read_word(thread, registers.rdi)
    return int(registers.rdi)
