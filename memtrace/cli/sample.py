import re

import click

from memtrace.cli.options import (
    Seconds,
    duration_option,
    prepare_command,
    settings_options,
    user_option,
)
from memtrace.cli.output import output_options
from memtrace.process.user import chosen_user
from memtrace.tracer.attach import check_targets
from memtrace.tracer.output import Output
from memtrace.tracer.sampling.plan import Plan
from memtrace.tracer.settings import Settings

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:]*)):)?(?P<port>[0-9]{1,5})")
_PID = click.IntRange(1, 1 << 22)


class _PidsOrProgram(click.Command):
    """Options may stand on either side of the PIDs, so only `--` tells a program from them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["program"] = tuple(args[end + 1 :])
        return rest


def _address(_context: click.Context, _option: object, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    match = _ADDRESS.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        raise click.BadParameter(f"{text!r} is not PORT or HOST:PORT, such as 127.0.0.1:9476")
    return match["ipv6"] or match["host"] or "127.0.0.1", int(match["port"])


@click.command("sample", cls=_PidsOrProgram)
@click.argument("pids", metavar="(PID... | -- CMD [ARG...])", nargs=-1, type=_PID)
@duration_option
@click.option(
    "--sample-bytes",
    type=click.IntRange(1, 1 << 32),
    default=Plan.sample_bytes,
    metavar="N",
    help=f"Take one sample in about this many allocated bytes ({Plan.sample_bytes}).",
)
@click.option(
    "--growth-window",
    type=Seconds(),
    default=Plan.window,
    metavar="SECONDS",
    help=f"How long a site must keep rising to be a finding ({Plan.window:g}).",
)
@click.option(
    "--interval",
    type=Seconds(),
    default=Plan.interval,
    metavar="SECONDS",
    help=f"Rewrite the saved reports this often ({Plan.interval:g}), and on SIGUSR1.",
)
@click.option(
    "--listen",
    metavar="[HOST:]PORT",
    callback=_address,
    help="Serve /metrics and /debug/pprof/heap, on 127.0.0.1 unless a host is given.",
)
@user_option
@settings_options("max_pause", "only", "all_children", "depth", "debug_folders")
@output_options
def command(
    pids: tuple[int, ...],
    program: tuple[str, ...],
    duration: float | None,
    sample_bytes: int,
    growth_window: float,
    interval: float,
    listen: tuple[str, int] | None,
    user: str | None,
    settings: Settings,
    output: Output,
) -> int:
    """Find leaks and growth in production, at almost no cost."""
    if bool(pids) == bool(program):
        raise click.UsageError("give either the PIDs of running processes, or -- and a command")
    if pids and user:
        raise click.UsageError("--user is for a command that memtrace starts, not for a PID")
    check_targets(pids)
    if pids:
        output.prepare(chosen_user())
    target = pids or prepare_command(program, user, output)

    from memtrace.tracer.sampling.watch import sample

    plan = Plan(sample_bytes, growth_window, interval, duration, listen)
    return sample(target, plan, settings, output)
