"""The entry point: finds the command, and turns each failure into one line."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from memtrace.errors import EXIT_FAILED, MemtraceError
from memtrace.tracer.messages import Messages

_COMMANDS = ["run", "attach", "sample", "uninit", "report", "diff", "guard", "doctor"]
_EXIT_INTERRUPTED = 130


class _Commands(click.Group):
    """Imports only the command that is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            ctx.fail(f"{cmd_name!r} is no command; to check a program: memtrace -- {cmd_name}")
        command: click.Command = import_module(f"memtrace.cli.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="memtrace")
def _memtrace() -> None:
    """A heap checker for unmodified Linux programs.

    `memtrace [OPTIONS] -- CMD [ARG...]` is short for `memtrace run`.
    """


def _status_of(arguments: list[str]) -> int:
    if "--" in arguments and arguments[0] not in _COMMANDS:
        arguments = ["run", *arguments]
    try:
        return int(_memtrace.main(arguments, "memtrace", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        Messages().write(f"{error.format_message()}\n")
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "memtrace"
        Messages().say(f"{error.format_message()} (see `{path} --help`)")
    except MemtraceError as error:
        Messages().say(str(error))
        return error.status
    except click.Abort:
        return _EXIT_INTERRUPTED
    except MemoryError:
        Messages().say("out of memory; `memtrace sample` needs far less")
    except OSError as error:
        Messages().say(f"the system refused memtrace a resource: {error}")
    except Exception:  # a bug of ours must not pass for the program's own status of 1
        import traceback

        Messages().write(traceback.format_exc())
    return EXIT_FAILED


def main() -> NoReturn:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy would start a thread for each core
    gc.set_threshold(50_000)  # imports and stacks make many objects, and hardly any cycles
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, no child could be waited for
    _hold_standard_descriptors()
    status = _status_of(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or EXIT_FAILED
    os._exit(status)  # tearing down a large heap of objects would only take time


def _hold_standard_descriptors() -> None:
    """If one is closed, a file of ours would take its number, and get our messages.

    The stand-in closes on exec, so the program finds it closed as well.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
