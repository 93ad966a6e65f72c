"""The options that say what is printed and saved."""

import functools
from collections.abc import Callable
from typing import Any

import click

from memtrace.errors import EXIT_FINDINGS
from memtrace.report.formats import FORMATS
from memtrace.report.kinds import KINDS, LEFT_AT_EXIT
from memtrace.tracer.output import Output


def _kinds(_context: click.Context, _option: object, values: tuple[str, ...]) -> list[str] | None:
    if not values:
        return None
    chosen = {word.strip() for value in values for word in value.split(",")}
    if unknown := sorted(chosen - {"all", *KINDS}):
        raise click.BadParameter(f"{unknown[0]!r} is no kind; use all, or: {', '.join(KINDS)}")
    if "still-reachable" in chosen:
        chosen.update(LEFT_AT_EXIT)
    return [kind for kind in KINDS if kind in chosen or "all" in chosen]


def _require_gdb(_context: click.Context, _option: object, wanted: bool) -> bool:
    if wanted:
        from memtrace.tracer.debugger import find_gdb

        find_gdb()
    return wanted


gdb_option = click.option(
    "--gdb", is_flag=True, callback=_require_gdb, help="Open gdb at the first bad free or error."
)
fail_on_option = click.option(
    "--fail-on",
    metavar="KIND,...",
    multiple=True,
    callback=_kinds,
    help="Only these kinds of finding change the exit status. With still-reachable or all, "
    "every block left at exit is a finding.",
)
error_exitcode_option = click.option(
    "--error-exitcode",
    type=click.IntRange(0, 255),
    default=EXIT_FINDINGS,
    metavar="N",
    help=f"The exit status for findings, in place of {EXIT_FINDINGS}.",
)
suppressions_option = click.option(
    "--suppressions",
    "suppression_files",
    metavar="FILE",
    multiple=True,
    help="Leave out what this Valgrind or LeakSanitizer file matches. Repeatable.",
)
gen_suppressions_option = click.option(
    "--gen-suppressions",
    metavar="[FILE]",
    is_flag=False,
    flag_value="/dev/stderr",
    help="Write a suppression for each finding, to FILE or stderr.",
)
verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Show every finding, with library frames and full names."
)
log_option = click.option(
    "--log", metavar="FILE", help="Append memtrace's messages to FILE; - is stdout."
)
_OPTIONS = [
    *(
        click.option(f"--{name}", metavar="FILE", help=f"Save the report as {description}.")
        for name, description in FORMATS.items()
    ),
    error_exitcode_option,
    fail_on_option,
    suppressions_option,
    gen_suppressions_option,
    verbose_option,
    click.option("--contents", is_flag=True, help="Include the first bytes of reported blocks."),
    log_option,
]


def output_options(function: Callable[..., int]) -> Callable[..., int]:
    """Add the output options to a command, which receives them as `output`."""

    @functools.wraps(function)
    def with_output(*arguments: object, **options: Any) -> int:
        paths = {name: path for name in FORMATS if (path := options.pop(name)) is not None}
        settings = options.keys() & Output.__dataclass_fields__
        output = Output(paths, **{name: options.pop(name) for name in settings})
        return function(*arguments, output=output, **options)

    for option in reversed(_OPTIONS):
        option(with_output)
    return with_output
