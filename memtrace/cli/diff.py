"""`memtrace diff`: what is new, fixed and grown between two saved reports."""

from pathlib import Path

import click

from memtrace.cli.output import error_exitcode_option, fail_on_option, verbose_option
from memtrace.errors import EXIT_INCOMPLETE
from memtrace.report import files, json, text
from memtrace.report.diff_text import Comparison
from memtrace.tracer.messages import Messages


@click.command("diff")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@error_exitcode_option
@fail_on_option
@verbose_option
def command(
    old: Path, new: Path, error_exitcode: int, fail_on: list[str] | None, verbose: bool
) -> int:
    """Compare two saved reports. Only new or grown findings fail."""
    before, after = json.load(old), json.load(new)
    after.fail_on = fail_on or after.fail_on
    with json.refusing_absurd_numbers(old, new):
        comparison = Comparison(before, after, verbose)
        files.write("-", text.join(comparison.lines(), Messages(1).colour).encode())
    if comparison.failed:
        return error_exitcode
    return EXIT_INCOMPLETE if before.complete and not after.complete else 0
