"""What the first run's log says of its processes, and of those that went unchecked."""

from collections.abc import Iterator

from memtrace.capture.guard.protocol import Remark
from memtrace.process import procfs
from memtrace.report.model import Process, Summary
from memtrace.tracer.uninit.board import Entry, Kind, Log, Totals
from memtrace.tracer.uninit.warden import Ending

_REMARKS: dict[int, str] = {
    Remark.OWN_MALLOC: "it uses an allocator of its own; build it with the C library's malloc",
    Remark.UNGUARDED_SHELL: "it cleared its environment and ran a shell command without the guard",
}
_SILENT = "the guard did not start in it: it is static, setuid, another user's or in a sandbox"


def processes(log: Log) -> list[Process]:
    return [
        Process(pid=entry.pid, program=procfs.text(entry.path))
        for entry in log.entries
        if entry.kind == Kind.START
    ]


def totals(log: Log) -> Totals:
    """Of the processes that called exit."""
    rows = [entry.totals for entry in log.entries if entry.kind == Kind.EXIT]
    sums = Totals(*map(sum, zip(Totals(0, 0, 0, 0, 0), *rows, strict=True)))
    return sums._replace(peak=max((row.peak for row in rows), default=0))


def summary(log: Log, seconds: float) -> Summary:
    allocations, frees, live, peak, _ = totals(log)
    return Summary(
        allocations=allocations, frees=frees, live_bytes=live, peak_bytes=peak, seconds=seconds
    )


def gaps(log: Log, ending: Ending, command: str) -> Iterator[str]:
    programs = {process.pid: process.program for process in processes(log)}
    if not programs:
        yield f"{command} was not checked: {_SILENT}"
    for entry in _unanswered_execs(log):
        yield f"{procfs.text(entry.path)} was not checked: {_SILENT}"
    for entry in log.entries:
        if entry.kind == Kind.REMARK and entry.first in _REMARKS:
            yield f"{programs.get(entry.pid, command)} was not checked: {_REMARKS[entry.first]}"
    if not log.is_whole:
        yield "the guard's log of processes overflowed or was damaged, so some may be unchecked"
    if log.fell_short:
        yield "parts of large blocks were left unfilled; raise --fill-limit if memory allows"
    if ending.left_processes:
        yield "processes that outlived the program were killed; --wait-children waits for them"


def _unanswered_execs(log: Log) -> Iterator[Entry]:
    """posix_spawn logs an exec after the fact, so the times decide and not the order."""
    started: dict[int, int] = {}
    attempts: dict[int, list[Entry]] = {}
    for entry in log.entries:
        if entry.kind == Kind.START:
            started[entry.pid] = entry.first
        elif entry.kind == Kind.EXEC:
            attempts.setdefault(entry.pid, []).append(entry)
        elif entry.kind == Kind.EXEC_FAILED and attempts.get(entry.pid):
            attempts[entry.pid].pop()
    for pid, entries in attempts.items():
        yield from (entry for entry in entries if entry.first > started.get(pid, 0))
