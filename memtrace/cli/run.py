import click

from memtrace.cli.options import LAUNCHING, prepare_command, settings_options, user_option
from memtrace.cli.output import output_options
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings


@click.command("run", context_settings=LAUNCHING)
@click.argument("arguments", metavar="-- CMD [ARG...]", nargs=-1, required=True)
@click.option("--guard/--no-guard", default=None)
@user_option
@settings_options(
    "only", "all_children", "wait_children", "depth", "allocators", "mmap", "debug_folders", "gdb"
)
@output_options
def command(
    arguments: tuple[str, ...],
    guard: bool | None,
    user: str | None,
    settings: Settings,
    output: Output,
) -> int:
    """Run a program and check its heap."""
    from memtrace.tracer.probing import run_with_probes

    return run_with_probes(prepare_command(arguments, user, output), settings, output)
