import click

from memtrace.cli.fd_options import fd_options
from memtrace.cli.options import duration_option, pids_argument, settings_options
from memtrace.cli.output import output_options
from memtrace.errors import MemtraceError
from memtrace.process.user import chosen_user
from memtrace.tracer.attach import check_targets
from memtrace.tracer.guarding.start import attach_to_guard, has_guard
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings


@click.command("attach")
@pids_argument
@duration_option
@click.option(
    "--inject",
    is_flag=True,
    help="Record by code placed in the process: many times faster, and needs no eBPF.",
)
@settings_options(
    "max_pause", "only", "all_children", "depth", "allocators", "mmap", "debug_folders"
)
@fd_options
@output_options
def command(
    pids: tuple[int, ...], duration: float | None, inject: bool, settings: Settings, output: Output
) -> int:
    """Check the heap of a running process."""
    check_targets(pids)
    output.prepare(chosen_user())
    if settings.heap and any(map(has_guard, pids)):
        return attach_to_guard(pids, duration, settings, output)
    if settings.heap and inject:
        from memtrace.tracer.injecting import attach_with_inject

        return attach_with_inject(pids, duration, settings, output)
    from memtrace.capture.probes.compiler import NoProbesError
    from memtrace.tracer.probing import attach_with_probes

    try:
        return attach_with_probes(pids, duration, settings, output)
    except NoProbesError as error:
        if settings.fds:
            raise
        raise MemtraceError(f"{error}; or add --inject, which needs only ptrace") from None
