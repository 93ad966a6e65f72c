import click

from memtrace.cli.fd_options import fd_options
from memtrace.cli.guard_options import GuardChoice, guard_options
from memtrace.cli.options import LAUNCHING, prepare_command, settings_options, user_option
from memtrace.cli.output import output_options
from memtrace.process.keeper.spawn import NoPtraceError
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings


@click.command("run", context_settings=LAUNCHING)
@click.argument("arguments", metavar="-- CMD [ARG...]", nargs=-1, required=True)
@guard_options
@user_option
@settings_options(
    "only", "all_children", "wait_children", "depth", "allocators", "mmap", "debug_folders", "gdb"
)
@fd_options
@output_options
def command(
    arguments: tuple[str, ...],
    guard: GuardChoice,
    user: str | None,
    settings: Settings,
    output: Output,
) -> int:
    """Run a program and check its heap."""
    program = prepare_command(arguments, user, output, settings.gdb)
    if not guard.wanted:
        from memtrace.capture.probes.compiler import NoProbesError
        from memtrace.tracer.probing import run_with_probes

        try:
            return run_with_probes(program, settings, output)
        except (NoProbesError, NoPtraceError) as error:
            if guard.wanted is False:
                raise
            output.say(f"using the guard library: {str(error).partition(';')[0]}")
    from memtrace.tracer.guarding.start import run_with_guard

    return run_with_guard(program, settings, output, guard.settings)
