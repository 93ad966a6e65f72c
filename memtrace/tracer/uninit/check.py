"""The whole experiment, from the first run to the report."""

import math
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from memtrace.analysis.bisect_sites import NoiseError, Search
from memtrace.capture.guard.launch import with_guard
from memtrace.capture.guard.settings import Settings as GuardSettings
from memtrace.errors import EXIT_FAILED, MemtraceError
from memtrace.process import procfs
from memtrace.process.keeper.spawn import Command
from memtrace.report.model import Report
from memtrace.report.wording import counted
from memtrace.tracer import signals
from memtrace.tracer.launch import GRACE_FOR_CHILDREN
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings
from memtrace.tracer.uninit import coverage
from memtrace.tracer.uninit.compared import ComparedFile
from memtrace.tracer.uninit.laboratory import Laboratory
from memtrace.tracer.uninit.runs import InterruptError, Runner
from memtrace.tracer.uninit.warden import KILLED_BY, Start

_UNCHECKED = ["stack variables", "reads that change nothing observable"]
_REMEDY = "check a build that is linked dynamically with glibc"


class Experiment(NamedTuple):
    compared: tuple[str, ...]
    timeout: float | None
    fill_limit: str


def check(command: Command, experiment: Experiment, settings: Settings, output: Output) -> int:
    procfs.require_own_namespace()
    report = Report(source="guard", mode="uninit", complete=False, unchecked=_UNCHECKED)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    ending = [n for n in (*signals.ENDING, signal.SIGQUIT) if signal.getsignal(n) != signal.SIG_IGN]
    grace = math.inf if settings.wait_children else GRACE_FOR_CHILDREN
    with signals.deferred(ending) as pending, _workplace() as (folder, files):
        board = folder / "board"
        command = with_guard(command, _guard_settings(experiment, settings), bytes(board), _REMEDY)
        files += [ComparedFile(name, command.user, folder) for name in experiment.compared]
        runner = Runner(Start(command, mask, grace), board, files, experiment.timeout, pending)
        laboratory = Laboratory(runner, command.user, output.say)
        search = Search(laboratory)
        output.say("the command will run several times; only the first run's output is shown")
        status = 0
        try:
            status = _first_run(runner, files, report, command.arguments[0])
            search.run()
        except InterruptError as interrupt:
            status = KILLED_BY + interrupt.number
            report.gaps.append("interrupted before the search was done")
        except NoiseError as noise:
            if noise.with_zeros or not search.culprits:
                return _refuse_noise(noise, report, output)
            report.gaps.append(f"{noise.divergence.channel} also changes at times, for no one site")
    if search.culprits:
        from memtrace.tracer.uninit.findings import findings

        shown = output.publish(report)
        report.findings = findings(search.culprits, laboratory, settings.debug_folders, shown)
    report.gaps += search.gaps
    report.complete = not report.gaps
    report.notes.append(f"the command ran {counted(runner.count, 'time')}")
    return output.finish(report, status)


def _guard_settings(experiment: Experiment, settings: Settings) -> GuardSettings:
    """A program that gets away with using a block just after freeing it does so here too."""
    guard = GuardSettings(f"fill-freed=off,depth={settings.depth}")
    guard.set("fill-new-limit", experiment.fill_limit, "--fill-limit")
    return guard


@contextmanager
def _workplace() -> Iterator[tuple[Path, list[ComparedFile]]]:
    """A temporary folder. It stays if a compared file could not be put back from it."""
    files: list[ComparedFile] = []
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix="memtrace-uninit-")).absolute()
        folder.chmod(0o711)
        yield folder, files
    except OSError as error:
        raise MemtraceError(
            f"cannot repeat the command: {error.strerror}; check TMPDIR's room and `ulimit -a`"
        ) from None
    finally:
        failures = []
        for file in files:
            try:
                file.restore()
            except MemtraceError as error:
                failures.append(str(error).partition(";")[0])
        if failures:
            raise MemtraceError(f"{failures[0]}; its earlier contents are in {folder}")
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _first_run(runner: Runner, files: list[ComparedFile], report: Report, name: str) -> int:
    """Returns the program's exit status."""
    began = time.monotonic()
    ending, log = runner.first()
    report.summary = coverage.summary(log, round(time.monotonic() - began, 3))
    report.processes = coverage.processes(log)
    for process in [each for each in report.processes if each.pid == ending.pid][-1:]:
        process.exit_status = ending.exit_status
    report.gaps += dict.fromkeys(coverage.gaps(log, ending, name))
    if errors := coverage.totals(log).errors:
        report.notes.append(f"{counted(errors, 'heap error')}, which `memtrace run --guard` shows")
    for file in files:
        if file.was_never_there:
            report.gaps.append(f"the command made no file {file.name}; check --compare")
        elif file.was_left_alone:
            report.notes.append(f"the first run did not write {file.name}")
    return ending.exit_status


def _refuse_noise(noise: NoiseError, report: Report, output: Output) -> int:
    channel, first, second, place, _ = noise.divergence
    where = f"{channel} differs{f' in {place}' if place else ''}"
    when = "between runs with the same fill" if noise.with_zeros else "in only some runs"
    report.gaps.append(f"the program is not deterministic: {where} {when}")
    output.say(report.gaps[-1])
    output.say(f"  one run: {first}")
    output.say(f"  another: {second}")
    output.say("no site is blamed; make its output repeatable: fix seeds, clocks and thread order")
    output.save(report)
    return EXIT_FAILED
