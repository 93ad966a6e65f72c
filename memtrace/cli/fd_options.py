"""The options that turn on the check of descriptors. Cheap to import."""

import dataclasses
import functools
import math
from typing import Any

import click

from memtrace.cli.options import CommandFunction, Seconds
from memtrace.tracer.settings import Settings

_LONGEST_GRACE = 1e9


def _kinds(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> tuple[str, ...] | None:
    words = [word.strip() for text in texts for word in text.split(",")]
    kinds = tuple(word.removesuffix("s") + "s" for word in words)
    for word, kind in zip(words, kinds, strict=True):
        if kind not in Settings.fd_kinds:
            raise click.BadParameter(f"{word!r} is not one of {', '.join(Settings.fd_kinds)}")
    return kinds or None


def _grace(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 0 <= value <= _LONGEST_GRACE):
        raise click.BadParameter(f"{value:g} is not a number of seconds from 0 up")
    return value


_OPTIONS = [
    click.option(
        "--fds",
        is_flag=True,
        help="Find leaked file descriptors too. --no-heap and the --fd options imply it.",
    ),
    click.option("--no-heap", is_flag=True, help="Trace descriptors alone, which costs far less."),
    click.option(
        "--fd-min-life",
        type=Seconds(),
        metavar="SECONDS",
        help=f"Warn of descriptors that stay open for longer ({Settings.fd_min_life:g}).",
    ),
    click.option(
        "--fd-grace",
        type=float,
        callback=_grace,
        metavar="SECONDS",
        help=f"Do not warn of those that a program opens in its first seconds "
        f"({Settings.fd_grace:g}).",
    ),
    click.option(
        "--fd-kinds",
        multiple=True,
        callback=_kinds,
        metavar="KINDS",
        help=f"Check only some of {','.join(Settings.fd_kinds)}.",
    ),
]


def fd_options(function: CommandFunction) -> CommandFunction:
    """Goes below `settings_options`, whose `settings` it fills in."""

    @functools.wraps(function)
    def with_descriptors(settings: Settings, fds: bool, no_heap: bool, **options: Any) -> int:
        values = {name: options.pop(name) for name in ("fd_min_life", "fd_grace", "fd_kinds")}
        given = {name: value for name, value in values.items() if value is not None}
        if no_heap and (settings.allocators or settings.mmap or settings.gdb):
            raise click.UsageError("--allocator, --mmap and --gdb need the heap; drop --no-heap")
        wanted = fds or no_heap or bool(given)
        settings = dataclasses.replace(settings, fds=wanted, heap=not no_heap, **given)
        return function(settings=settings, **options)

    for option in reversed(_OPTIONS):
        option(with_descriptors)
    return with_descriptors
