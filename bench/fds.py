"""--fds --no-heap: what it costs a traced redis-server, and any other process on the machine."""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from bench.timing import Row, figure, medians, memtrace
from memtrace.capture.probes import kernel
from tests import harness

REQUESTS = 100_000
REPEATS = 11
RETURN_ZERO = struct.pack("BBhiBBhi", 0xB7, 0, 0, 0, 0x95, 0, 0, 0)

CALL_LOOP = r"""
#include <stdio.h>
#include <time.h>
#include <unistd.h>

int main(void) {
    enum { CALLS = 1000000 };
    clock_t start = clock();
    for (int call = 0; call < CALLS; call++)
        getppid();
    printf("%.1f ns/call\n", (clock() - start) * 1e9 / CLOCKS_PER_SEC / CALLS);
}
"""

Work = Callable[[], float]


def while_tracing(pid: int, work: Work) -> float:
    tracer = memtrace("attach", "--fds", "--no-heap")(pid)
    value = work()
    report = tracer.stop().report
    assert report["complete"], report["gaps"]
    return value


def with_empty_hook(work: Work) -> float:
    """The floor: what the kernel charges for the tracepoint itself."""
    with ExitStack() as descriptors:
        kind, attach = kernel.ProgramType.RAW_TRACEPOINT, kernel.AttachType.DEFAULT
        program = kernel.load_program(RETURN_ZERO, {}, kind, attach)
        descriptors.callback(os.close, program)
        descriptors.callback(os.close, kernel.link_raw_tracepoint(program, "sys_exit"))
        return work()


def start_redis() -> tuple[harness.Child, Work]:
    """The server, and a function that gives its requests a second."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        host, port = unused.getsockname()
    options = ["--bind", host, "--port", port, "--save", ""]
    server = harness.start(harness.need("redis-server"), *options, ready="Ready to accept")
    command = [
        harness.need("redis-benchmark"),
        "-h",
        host,
        "-p",
        port,
        "-n",
        REQUESTS,
        "-q",
        "-t",
        "set",
    ]
    return server, lambda: figure(harness.execute(*command).stdout, "requests per second")


def compare(pid: int, work: Work, repeats: int) -> dict[str, float]:
    contenders = {
        "no hook": work,
        "empty hook": partial(with_empty_hook, work),
        "memtrace": partial(while_tracing, pid, work),
    }
    return medians(contenders, repeats)


def measure() -> Iterator[Row]:
    server, load = start_redis()
    rates = compare(server.pid, load, REPEATS)
    row = partial(Row, "redis-server, attached", rates["memtrace"], "requests/s")
    yield row(("no hook", rates["no hook"]), at_least=0.97)
    yield row(("empty hook", rates["empty hook"]))

    program = harness.build_text(CALL_LOOP)
    costs = compare(server.pid, lambda: figure(harness.execute(program).stdout, "ns/call"), 5)
    for peer in ("no hook", "empty hook"):
        yield Row(
            "getppid in an untraced process", costs["memtrace"], "ns/call", (peer, costs[peer])
        )
