"""Runs the named benchmarks, or all, and prints each figure against its target."""

import importlib
import os
import platform
import re
import sys
import time
from pathlib import Path

import click
import pytest
from tabulate import tabulate

from tests import harness

NAMES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if "def measure(" in path.read_text() and path.stem != "__main__"
)


def machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return (
        f"{processor}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; "
        f"{platform.freedesktop_os_release()['PRETTY_NAME']}, Linux {platform.release()}, "
        f"{' '.join(platform.libc_ver())}, Python {platform.python_version()}"
    )


def run(name: str) -> bool:
    """Prints one benchmark's table, and says whether all of it could be measured."""
    started, rows, failure = time.monotonic(), [], None
    try:
        for row in importlib.import_module(f"bench.{name}").measure():
            rows.append(row.cells())
    except (AssertionError, pytest.fail.Exception, pytest.skip.Exception) as error:
        failure = error
    finally:
        harness.end_children()
    print(f"\n## {name} ({time.monotonic() - started:.0f} s)\n")
    headers = ["Work", "memtrace", "Peer", "Ratio", "Target", "Result"]
    print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)
    if failure:
        print(f"\nNot finished: {failure}")
    return failure is None


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(names: tuple[str, ...]) -> None:
    print(machine())
    with harness.session():
        finished = [run(name) for name in names or NAMES]
    sys.exit(0 if all(finished) else 1)


main(prog_name="scripts/bench")
