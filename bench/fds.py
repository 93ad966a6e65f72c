"""--fds --no-heap: what it costs a traced redis-server, and any other process on the machine."""

from collections.abc import Callable, Iterator
from functools import partial

from bench.timing import Row, figure, medians, memtrace
from tests import harness

REQUESTS = 150_000
REPEATS = 15

CALL_LOOP = r"""
#include <stdio.h>
#include <time.h>
#include <unistd.h>

int main(void) {
    enum { CALLS = 2000000 };
    clock_t start = clock();
    for (int call = 0; call < CALLS; call++)
        getppid();
    printf("%.1f ns/call\n", (clock() - start) * 1e9 / CLOCKS_PER_SEC / CALLS);
}
"""


def while_tracing(pid: int, work: Callable[[], float]) -> float:
    tracer = memtrace("attach", "--fds", "--no-heap")(pid)
    value = work()
    report = tracer.stop().report
    assert report["complete"], report["gaps"]
    return value


def start_redis() -> tuple[harness.Child, Callable[[], float]]:
    """The server, and a function that gives its requests a second."""
    socket = harness.new_folder() / "redis.socket"
    options = ["--port", 0, "--unixsocket", socket, "--save", ""]
    server = harness.start(harness.need("redis-server"), *options, ready="eady to accept")

    def load() -> float:
        options = ["-s", socket, "-n", REQUESTS, "-t", "set", "-q"]
        output = harness.execute(harness.need("redis-benchmark"), *options).stdout
        return figure(output, "requests per second")

    return server, load


def measure() -> Iterator[Row]:
    server, load = start_redis()
    idle = harness.start("sh", "-c", "echo ready; read line")
    rates = medians(
        {
            "alone": load,
            "traced": partial(while_tracing, server.pid, load),
            "beside": partial(while_tracing, idle.pid, load),
        },
        REPEATS,
    )
    alone = ("without memtrace", rates["alone"])
    yield Row("redis-server, traced", rates["traced"], "requests/s", alone, at_least=0.97)
    yield Row("redis-server, while another is traced", rates["beside"], "requests/s", alone)

    program = harness.build_text(CALL_LOOP)

    def call() -> float:
        return figure(harness.execute(program).stdout, "ns/call")

    cost = medians({"alone": call, "beside": partial(while_tracing, idle.pid, call)}, 5)
    alone = ("without memtrace", cost["alone"])
    yield Row("getppid, while another is traced", cost["beside"], "ns/call", alone)
