"""All that a tracing command prints and saves.

The program is launched before anything heavy is imported, so most imports here are late.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from memtrace.errors import EXIT_FAILED, EXIT_FINDINGS, EXIT_INCOMPLETE, MemtraceError
from memtrace.process.excerpts import Sources
from memtrace.report import files, formats
from memtrace.tracer.messages import Messages

if TYPE_CHECKING:
    from memtrace.analysis.suppressions import Suppressions
    from memtrace.process.user import User
    from memtrace.report.model import Finding, Report

MOST_ANNOUNCEMENTS = 20
LAUNCHED_MODES = ("run", "fence", "uninit")


@dataclass
class Output:
    paths: dict[str, str] = field(default_factory=dict)  # by format
    error_exitcode: int = EXIT_FINDINGS
    fail_on: list[str] | None = None  # None: every finding fails
    suppression_files: tuple[str, ...] = ()
    gen_suppressions: str | None = None
    verbose: bool = False
    contents: bool = False
    log: str | None = None

    def __post_init__(self) -> None:
        self.messages = Messages()
        self._sources = Sources()
        self._user: User | None = None
        self._suppressions: Suppressions | None = None
        self._announced = 0

    @property
    def wants_still_reachable(self) -> bool:
        return "still-reachable" in (self.fail_on or ())

    def prepare(self, user: User | None = None) -> None:
        """Fail before the run on whatever would fail after it. `user` owns the files."""
        self._user = user
        outputs = [*self.paths.values(), *filter(None, [self.gen_suppressions])]
        if self.suppression_files:
            from memtrace.analysis.suppressions import Suppressions
            from memtrace.report.supp import read_all

            with self._as_user():
                entries = read_all(self.suppression_files)
            self._suppressions = Suppressions(entries)
        with self._as_user():
            files.require_distinct([*self.suppression_files, *filter(None, [self.log])], outputs)
            for name in outputs:
                files.check_writable(name)
            if self.log:
                self.messages.open_log(self.log)

    def attached_to(self, pid: int, user: User) -> None:
        """From now on, show only source files that this process can read, under its own root."""
        self._sources.restrict(pid, user)

    def say(self, text: str) -> None:
        self.messages.say(text)

    def suppresses(self, finding: Finding) -> bool:
        return self._suppressions is not None and self._suppressions.matches(finding)

    def announce(self, finding: Finding) -> None:
        """Tell of an error as it happens. Call it once for each distinct finding."""
        from memtrace.report.explain import brief

        if self.suppresses(finding):
            return
        self._announced += 1
        if self._announced <= MOST_ANNOUNCEMENTS:
            self.say(brief(finding, _directory()))
        elif self._announced == MOST_ANNOUNCEMENTS + 1:
            self.say("further errors are left to the report")

    def explain(self, finding: Finding) -> None:
        """Print one finding in full, ahead of the report."""
        from memtrace.report import text
        from memtrace.report.model import Report

        report = self.publish(Report(source="probes", complete=False, findings=[finding]))
        lines = text.Page(report, self.verbose).finding(finding)
        self.messages.write(text.join(lines, self.messages.colour))

    def publish(self, report: Report) -> Report:
        """A copy of the report as the user is to see it: suppressed, ranked, with its source."""
        from msgspec.structs import replace

        from memtrace.process.debug_packages import debug_packages
        from memtrace.report.verdict import ranked

        if self._suppressions:
            report = self._suppressions.apply(report)
        report = replace(
            report,
            findings=ranked(report.findings),
            fail_on=self.fail_on,
            debug_packages=debug_packages(report),
            directory=report.directory or _directory(),
        )
        return self._sources.add_to(report, self._user)

    def save(self, report: Report) -> bool:
        """Write the files that were asked for. A failure is told, and the result is then False."""
        return self.write(self.publish(report))

    def finish(self, report: Report, program_status: int | None) -> int:
        """Save and print the report, and give the exit status."""
        from memtrace.report import text, verdict

        report = self.publish(report)
        saved = self.write(report)
        self.messages.write(text.layout(report, self.verbose, self.messages.colour))
        if program_status:
            return program_status
        if not saved:
            return EXIT_FAILED
        if verdict.failures(report):
            return self.error_exitcode
        return EXIT_INCOMPLETE if report.mode in LAUNCHED_MODES and not report.complete else 0

    def write(self, report: Report) -> bool:
        written = [
            self._write_file(path, formats.render(name, report))
            for name, path in self.paths.items()
        ]
        if self.gen_suppressions:
            from memtrace.report import supp

            written.append(self._write_file(self.gen_suppressions, supp.render(report)))
        return all(written)

    def _write_file(self, name: str, data: bytes) -> bool:
        try:
            with self._as_user():
                files.write(name, data)
        except MemtraceError as error:
            self.say(str(error))
            return False
        return True

    def _as_user(self) -> AbstractContextManager[object]:
        return self._user.acting() if self._user else nullcontext()


def _directory() -> str:
    try:
        return bytes(Path.cwd()).decode(errors="backslashreplace")
    except FileNotFoundError:
        return ""
