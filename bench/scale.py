"""Each kind of size against a tenth of it, and the scan at exit against its peers."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.timing import Row, figure, medians
from memtrace.process import procfs
from tests import harness

SOURCE = "systems/scale.c"
LOST_BYTES = 77
LINEAR = 12  # times the cost of a tenth, with room for caches and noise
SIZES = (
    ("live blocks", "blocks", 10_000_000, "--guard"),
    ("MB of heap", "megabytes", 10_000, "--no-guard"),
    ("threads", "threads", 1_000, "--no-guard"),
    ("distinct stacks", "stacks", 100_000, "--no-guard"),
    ("short-lived children", "children", 500, "--no-guard"),
    ("short-lived children", "children", 500, "--guard"),
)
SCANNED = (("blocks of 32 bytes", "blocks", 2_000_000), ("blocks of 1 MB", "megabytes", 1_000))


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # of memtrace itself, at its peak
    seconds_after_exit: float


def cost(child: harness.Child, status: int) -> Cost:
    started, peak = time.monotonic(), 0
    while child.status is None:
        peak = max(peak, procfs.kilobytes(child.pid, "VmHWM"))
        time.sleep(0.002)
    ended = time.monotonic()
    assert child.status == status and f"{LOST_BYTES} byte" in child.stderr, child
    return Cost(ended - started, peak * 1024 / 1e6, ended - figure(child.stdout, "s at exit"))


def traced(mode: str, what: str, count: int) -> Cost:
    child = harness.Child(*harness.MEMTRACE, mode, "--", harness.build(SOURCE), what, count)
    measured = cost(child, 23)
    assert "found 1 leak" in child.stderr and "incomplete" not in child.stderr, child
    return measured


def against_a_tenth(name: str, what: str, count: int, mode: str) -> Iterator[Row]:
    free_kilobytes = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    if what == "megabytes" and free_kilobytes < 1200 * count:
        harness.lacking(f"{1.2 * count:,.0f} MB of free memory")
    tenth, whole = traced(mode, what, count // 10), traced(mode, what, count)
    work = f"{count:,} {name}, {'guard' if mode == '--guard' else 'probes'}"
    if what == "megabytes":  # the rest is the program's own page faults, which a VM makes erratic
        peer = "a tenth", tenth.seconds_after_exit
        yield Row(f"{work}: time after main", whole.seconds_after_exit, "s", peer, LINEAR)
    else:
        yield Row(f"{work}: time", whole.seconds, "s", ("a tenth", tenth.seconds), LINEAR)
    yield Row(f"{work}: memory", whole.megabytes, "MB", ("a tenth", tenth.megabytes), LINEAR)


def exit_scan(name: str, what: str, count: int) -> Iterator[Row]:
    """From the end of main to the end of the tool, so the report and the teardown count too."""
    valgrind = harness.need("valgrind"), "--leak-check=full", harness.build(SOURCE)
    sanitized = harness.build(SOURCE, "-fsanitize=leak")
    after = medians(
        {
            "memtrace": lambda: traced("--guard", what, count).seconds_after_exit,
            "Valgrind": lambda: cost(harness.Child(*valgrind, what, count), 0).seconds_after_exit,
            "LSan": lambda: cost(harness.Child(sanitized, what, count), 23).seconds_after_exit,
        },
        repeats=5,
    )
    row = partial(Row, f"exit scan, {count:,} {name}", after["memtrace"], "s", speedup=True)
    yield row(("Valgrind", after["Valgrind"]), at_least=2)
    yield row(("LeakSanitizer", after["LSan"]))


def measure() -> Iterator[Row]:
    for heap in SCANNED:
        yield from exit_scan(*heap)
    for size in SIZES:
        yield from against_a_tenth(*size)
