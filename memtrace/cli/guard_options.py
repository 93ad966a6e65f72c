"""The options that choose the guard and set it up. Cheap to import."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from memtrace.capture.guard.settings import SETTINGS, VARIABLE, Setting, Settings

# --depth is an option of every source.
_AS_OPTIONS = [setting for setting in SETTINGS.values() if setting.name != "depth"]


class GuardChoice(NamedTuple):
    wanted: bool | None  # None: only if eBPF cannot be used
    given: Settings  # as options

    @property
    def settings(self) -> Settings:
        """Options win over the environment."""
        settings = Settings(os.environ.get(VARIABLE, ""))
        settings.values |= self.given.values
        return settings


def _flag(setting: Setting) -> str:
    return "--guard-log" if setting.name == "log" else f"--{setting.name}"


def _keyword(setting: Setting) -> str:
    return "guard_" + setting.name.replace("-", "_")


def _option(setting: Setting) -> Callable[[Callable[..., int]], object]:
    if setting.form != "SWITCH":
        return click.option(
            _flag(setting), _keyword(setting), metavar=setting.form, help=setting.help
        )
    opposite = f"/--no-{setting.name}" if setting.name.startswith("fill") else ""
    return click.option(
        _flag(setting) + opposite, _keyword(setting), is_flag=True, default=None, help=setting.help
    )


def guard_options(function: Callable[..., int]) -> Callable[..., int]:
    """Add the guard's options to a command, which receives them as `guard`."""

    @functools.wraps(function)
    def with_guard(*arguments: object, guard: bool | None, **options: Any) -> int:
        given = Settings()
        for setting in _AS_OPTIONS:
            if (value := options.pop(_keyword(setting))) is None:
                continue
            if guard is False:
                raise click.UsageError(f"{_flag(setting)} needs the guard; leave out --no-guard")
            text = str(value).lower() if setting.form == "SWITCH" else value
            given.set(setting.name, text, _flag(setting))
        return function(
            *arguments, guard=GuardChoice(bool(given.values) or guard, given), **options
        )

    for setting in reversed(_AS_OPTIONS):
        _option(setting)(with_guard)
    click.option(
        "--guard/--no-guard",
        default=None,
        help="Preload the guard library, which also finds overflows and use after free. "
        "It is taken unasked if eBPF cannot be used. The options below imply it.",
    )(with_guard)
    return with_guard
