"""The options that several tracing commands share."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import click

from memtrace.cli.output import gdb_option
from memtrace.process.keeper.spawn import Command
from memtrace.process.user import chosen_user
from memtrace.tracer.output import Output
from memtrace.tracer.settings import MOST_DEPTH, Settings

CommandFunction = Callable[..., int]
Decorator = Callable[[CommandFunction], CommandFunction]

# Everything after the program's name is the program's.
LAUNCHING = {"allow_interspersed_args": False}


class Seconds(click.FloatRange):
    def __init__(self) -> None:
        super().__init__(0, min_open=True)
        self.name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        return seconds if math.isfinite(seconds) else self.fail(f"{value} is no time", param, ctx)


user_option = click.option(
    "--user",
    metavar="NAME",
    help="Run the program as this user. Under sudo: the one who called it.",
)
duration_option = click.option(
    "--duration", type=Seconds(), metavar="SECONDS", help="Stop tracing after this long."
)
pids_argument = click.argument(
    "pids", metavar="PID...", nargs=-1, required=True, type=click.IntRange(1, 1 << 22)
)

_SETTINGS: dict[str, Decorator] = {
    "max_pause": click.option(
        "--max-pause",
        type=Seconds(),
        default=Settings.max_pause * 1000,
        callback=lambda _context, _option, milliseconds: milliseconds / 1000,
        metavar="MS",
        help="Never pause the process for longer than this many milliseconds (250).",
    ),
    "only": click.option(
        "--only", metavar="GLOB", multiple=True, help="Check only programs of this name or path."
    ),
    "all_children": click.option(
        "--all-children",
        is_flag=True,
        help="Report leaks in child programs under /usr and /bin too.",
    ),
    "wait_children": click.option(
        "--wait-children", is_flag=True, help="Wait for processes that outlive the program."
    ),
    "depth": click.option(
        "--depth",
        type=click.IntRange(1, MOST_DEPTH),
        default=Settings.depth,
        metavar="N",
        help=f"Frames in each stack ({Settings.depth}).",
    ),
    "allocators": click.option(
        "--allocator",
        "allocators",
        metavar="FUNCTIONS",
        multiple=True,
        help="Also trace a pool of the program's own, as in 'pool_get:_,size pool_put:_,ptr'.",
    ),
    "mmap": click.option(
        "--mmap", is_flag=True, help="Also trace the regions that it maps itself."
    ),
    "debug_folders": click.option(
        "--debug-dir",
        "debug_folders",
        type=click.Path(exists=True, file_okay=False),
        metavar="FOLDER",
        multiple=True,
        help="Look for separate debug files here too.",
    ),
    "gdb": gdb_option,
}


def settings_options(*names: str) -> Decorator:
    """Add the options for these fields of Settings. The command receives them as `settings`."""

    def decorate(function: CommandFunction) -> CommandFunction:
        @functools.wraps(function)
        def with_settings(**options: Any) -> int:
            settings = Settings(**{name: options.pop(name) for name in names})
            return function(settings=settings, **options)

        for name in reversed(names):
            _SETTINGS[name](with_settings)
        return with_settings

    return decorate


def prepare_command(
    arguments: tuple[str, ...], user_name: str | None, output: Output, gdb: bool = False
) -> Command:
    user = chosen_user(user_name)
    output.prepare(user)
    if user.is_other:
        output.say(f"running the program as {user.name}; --user root runs it as root")
    return Command(list(arguments), user.environment(), user, debugger_parent=os.getpid() * gdb)
