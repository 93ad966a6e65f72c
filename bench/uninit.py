"""The time to a clean verdict from `memtrace uninit`, against Valgrind's."""

from collections.abc import Iterator
from functools import partial

from bench.guard import PROGRAMS
from bench.timing import Row, medians, seconds
from tests import harness


def measure() -> Iterator[Row]:
    for name in ("sqlite", "Lua"):
        command = PROGRAMS[name]
        harness.need(command[0])
        ours = partial(seconds, *harness.MEMTRACE, "uninit", "--", *command)
        took = medians({"memtrace": ours})
        peer = "Valgrind", seconds(harness.need("valgrind"), "--error-exitcode=1", *command)
        yield Row(f"{name}, clean verdict", took["memtrace"], "s", peer, at_least=3, speedup=True)
