import os

import click

from memtrace.cli.options import LAUNCHING, Seconds, prepare_command, settings_options, user_option
from memtrace.cli.output import output_options
from memtrace.report import files
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings


@click.command("uninit", context_settings=LAUNCHING)
@click.argument("arguments", metavar="-- CMD [ARG...]", nargs=-1, required=True)
@click.option(
    "--compare",
    metavar="FILE",
    multiple=True,
    help="Also compare this file, which the command writes. Repeatable.",
)
@click.option(
    "--timeout",
    type=Seconds(),
    metavar="SECONDS",
    help="A run that takes longer has hung. By default, ten times a usual run and 3 s.",
)
@click.option(
    "--fill-limit",
    default="1G",
    metavar="BYTES",
    help="Fill large blocks whole while the live heap is below this (1G).",
)
@user_option
@settings_options("wait_children", "depth", "debug_folders")
@output_options
def command(
    arguments: tuple[str, ...],
    compare: tuple[str, ...],
    timeout: float | None,
    fill_limit: str,
    user: str | None,
    settings: Settings,
    output: Output,
) -> int:
    """Find unset heap bytes that change what a program does. It runs several times."""
    from memtrace.tracer.uninit.check import Experiment, check

    compared = tuple({os.path.realpath(name): name for name in compare}.values())
    own = [*output.paths.values(), *filter(None, [output.log, output.gen_suppressions])]
    files.require_distinct(list(compared), own)
    program = prepare_command(arguments, user, output)
    return check(program, Experiment(compared, timeout, fill_limit), settings, output)
