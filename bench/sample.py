"""Sampling: what it costs the target, beside other samplers, and what it costs itself."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.timing import Row, churn, figure, medians, memleak, memtrace, workload
from memtrace.process import procfs
from tests import harness

PAIRS = 50_000_000
JEMALLOC = {"LD_PRELOAD": "libjemalloc.so.2"}
PROFILING = JEMALLOC | {"MALLOC_CONF": "prof:true,lg_prof_sample:19"}


def heaptrack(pid: int) -> None:
    harness.start(harness.need("heaptrack"), "--pid", pid, ready="injection finished")


def added_to_churn(threads: int) -> Iterator[Row]:
    pairs = partial(churn, threads=threads)
    cost = medians(
        {
            "native": partial(pairs, PAIRS),
            "memtrace": partial(pairs, PAIRS, attach=memtrace("sample")),
            "jemalloc": partial(pairs, PAIRS, env=JEMALLOC),
            "profiling": partial(pairs, PAIRS, env=PROFILING),
        },
        repeats=5,
    )
    cost |= medians(
        {
            "heaptrack -p": partial(pairs, PAIRS // 50, attach=heaptrack),
            "memleak -s 1000": partial(pairs, PAIRS // 1000, attach=memleak("-s", 1000)),
        },
        repeats=1,
    )
    # churn.c divides the wall time by the pairs of all threads; this is what each thread pays.
    added = {name: (cost[name] - cost["native"]) * threads for name in cost}
    added["jemalloc's profiler"] = added["profiling"] - added["jemalloc"]
    row = partial(Row, f"added to churn.c, threads: {threads}", added["memtrace"], "ns/pair")
    yield row(at_most=5)
    for peer in ("jemalloc's profiler", "heaptrack -p", "memleak -s 1000"):
        yield row((peer, added[peer]))


def lost_requests() -> Row:
    service = workload("service.cpp"), 2
    served = medians(
        {
            "native": lambda: figure(harness.execute(*service).stdout, "requests/s"),
            "sampled": lambda: figure(harness.run("sample", "--", *service).stdout, "requests/s"),
        },
        repeats=7,
    )
    loss = 100 * (1 - served["sampled"] / served["native"])
    return Row("requests/s that service.cpp loses", loss, "%", at_most=2)


def own_cost() -> Iterator[Row]:
    target = harness.start(workload("service.cpp"), 60)
    sampler = harness.trace("sample", target.pid, "--listen", "127.0.0.1:0")
    processes = [sampler.pid, *procfs.children(sampler.pid)]

    def cpu_seconds() -> float:
        tasks = (f"/proc/{pid}/task/{each}" for pid in processes for each in procfs.threads(pid))
        return sum(int(Path(task, "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    def share_of_a_core(seconds: float = 3) -> float:
        before = cpu_seconds()
        time.sleep(seconds)
        return 100 * (cpu_seconds() - before) / seconds

    def megabytes(pid: int) -> float:
        """Pages that memtrace's processes share count once."""
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return int(rollup.partition("Pss:")[2].split()[0]) * 1024 / 1e6

    # The median leaves out the slices that hold a scan.
    share = medians({"share": share_of_a_core}, repeats=7)["share"]
    yield Row("memtrace's share of a core between scans of service.cpp", share, "%", at_most=2)
    yield Row(
        "memtrace's memory, with its helpers", sum(map(megabytes, processes)), "MB", at_most=150
    )


def measure() -> Iterator[Row]:
    for threads in (1, 2):
        yield from added_to_churn(threads)
    yield lost_requests()
    yield from own_cost()
