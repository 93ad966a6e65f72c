"""`attach --inject` beside heaptrack and memleak, and the gate's pauses."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

from bench.sample import heaptrack
from bench.timing import Attach, Row, churn, figure, medians, memleak, workload
from tests import harness

PAIRS = 10_000_000


class Injection:
    """Attaches, and afterwards tells how many events were lost."""

    def __init__(self) -> None:
        self.lost = 0

    def churn(self, depth: int, threads: int) -> float:
        target = start_waiting("churn.c", PAIRS, depth, threads)
        return self.finish(target, self.attach(target.pid), "ns/pair")

    def attach(self, pid: int) -> harness.Child:
        return harness.trace("attach", "--inject", pid)

    def finish(self, target: harness.Child, tracer: harness.Child, unit: str) -> float:
        result = figure(target.finish("\n").stdout, unit)
        self.lost += tracer.wait().report["summary"]["lost_events"]
        return result


def per_pair(injection: Injection, depth: int, threads: int) -> Iterator[Row]:
    cost = medians(
        {
            "memtrace": partial(injection.churn, depth, threads),
            "heaptrack -p": partial(churn, PAIRS // 10, depth, threads, heaptrack),
        }
    )
    probed = churn(PAIRS // 200, depth, threads, memleak())
    row = partial(Row, f"churn.c, depth {depth}, threads: {threads}", cost["memtrace"], "ns/pair")
    yield row(("heaptrack -p", cost["heaptrack -p"]), at_most=0.5)
    yield row(("memleak", probed), at_least=30, speedup=True)


def per_request(injection: Injection) -> Row:
    def nanoseconds(attach: Attach | None) -> float:
        target = start_waiting("service.cpp", 2)
        tracer = attach and attach(target.pid)
        if isinstance(tracer, harness.Child):
            return 1e9 / injection.finish(target, tracer, "requests/s")
        return 1e9 / figure(target.finish("\n").stdout, "requests/s")

    tools = {"native": None, "memtrace": injection.attach, "heaptrack -p": heaptrack}
    cost = medians({name: partial(nanoseconds, attach) for name, attach in tools.items()})
    added = {name: cost[name] - cost["native"] for name in cost}
    peer = "heaptrack -p", added["heaptrack -p"]
    return Row("added to a request of service.cpp", added["memtrace"], "ns", peer, at_most=0.5)


def start_waiting(name: str, *arguments: object) -> harness.Child:
    waiter = harness.build("gate/wait_for_attach.c", "-shared", "-fPIC")
    environment = {"LD_PRELOAD": waiter, "WAIT_FOR_ATTACH": 1}
    return harness.start(workload(name), *arguments, env=environment)


def attaching() -> Iterator[Row]:
    """The installer is the same for `sample`."""
    target = harness.start(workload("pauses.c"), 100)
    starts, installs, removals = [], [], []
    for _ in range(7):
        target.ask("", "ms")
        started = time.perf_counter()
        tracer = harness.trace("attach", "--inject", target.pid)
        starts.append(time.perf_counter() - started)
        installs.append(figure(target.ask("", "ms"), "ms"))
        tracer.stop()
        removals.append(figure(target.ask("", "ms"), "ms"))
    yield Row("from the command to the first event", statistics.median(starts), "s", at_most=1)
    yield Row("pause to install, 100 threads", statistics.median(installs), "ms", at_most=20)
    yield Row("pause to scan or remove, 100 threads", statistics.median(removals), "ms", at_most=20)


def measure() -> Iterator[Row]:
    injection = Injection()
    for threads in (1, 2):
        for depth in (0, 16):
            yield from per_pair(injection, depth, threads)
    yield per_request(injection)
    yield Row("events lost in all of the above", injection.lost, "events", at_most=0)
    yield from attaching()
