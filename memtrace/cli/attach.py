import click

from memtrace.cli.options import duration_option, pids_argument, settings_options
from memtrace.cli.output import output_options
from memtrace.process.user import chosen_user
from memtrace.tracer.attach import check_targets
from memtrace.tracer.output import Output
from memtrace.tracer.probing import attach_with_probes
from memtrace.tracer.settings import Settings


@click.command("attach")
@pids_argument
@duration_option
@settings_options(
    "max_pause", "only", "all_children", "depth", "allocators", "mmap", "debug_folders"
)
@output_options
def command(
    pids: tuple[int, ...], duration: float | None, settings: Settings, output: Output
) -> int:
    """Check the heap of a running process."""
    check_targets(pids)
    output.prepare(chosen_user())
    return attach_with_probes(pids, duration, settings, output)
