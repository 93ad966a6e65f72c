"""What every benchmark uses: workloads, interleaved repeats, and rows of the table."""

import functools
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tests import harness

Attach = Callable[[int], object]  # starts a tool on a pid, and returns once it traces


@dataclass
class Row:
    """One figure. With a peer, the target applies to value / peer, and otherwise to the value."""

    work: str
    value: float
    unit: str
    peer: tuple[str, float] | None = None
    at_most: float | None = None
    at_least: float | None = None
    speedup: bool = False  # the ratio is peer / value: how many times as fast memtrace is

    def cells(self) -> list[str]:
        judged, unit, peer, ratio = self.value, f" {self.unit}", "", ""
        if self.peer:
            name, other = self.peer
            judged = other / self.value if self.speedup else self.value / other
            unit = "x as fast" if self.speedup else "x"
            peer, ratio = f"{name}: {_number(other)} {self.unit}", f"{judged:.2f}{unit}"
        target, met = "", None
        if self.at_most is not None:
            target, met = f"at most {self.at_most:g}{unit}", judged <= self.at_most
        elif self.at_least is not None:
            target, met = f"at least {self.at_least:g}{unit}", judged >= self.at_least
        result = {None: "", True: "met", False: "MISSED"}[met]
        return [self.work, f"{_number(self.value)} {self.unit}", peer, ratio, target, result]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def medians(contenders: Mapping[str, Callable[[], float]], repeats: int = 3) -> dict[str, float]:
    """Runs the contenders in turn, so that a drift in the machine's speed hits all alike."""
    rounds = []
    for _ in range(repeats):
        rounds.append({name: contender() for name, contender in contenders.items()})
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def workload(name: str, *flags: str) -> Path:
    return harness.build(harness.WORKLOADS / name, *flags)


def seconds(
    *command: object, env: Mapping[str, str] | None = None, stdin: Path | None = None
) -> float:
    """The wall time of a command, which must exit with 0."""
    with (stdin or Path(os.devnull)).open() as source:
        started = time.perf_counter()
        done = subprocess.run(
            list(map(str, command)),
            stdin=source,
            capture_output=True,
            text=True,
            env={**os.environ, **(env or {})},
            cwd=harness.new_folder(),
        )
        elapsed = time.perf_counter() - started
    assert done.returncode == 0, f"{command} exited with {done.returncode}: {done.stderr[-2000:]}"
    return elapsed


def figure(text: str, unit: str) -> float:
    """The number that a workload printed before `unit`."""
    return float(re.findall(rf"([\d.]+) {unit}", text)[-1])


def churn(
    pairs: int,
    depth: int = 0,
    threads: int = 1,
    attach: Attach | None = None,
    env: Mapping[str, str] | None = None,
) -> float:
    """Nanoseconds per pair in churn.c, which starts only when the tool has attached."""
    program = workload("churn.c", "-Dusleep=await_line", str(harness.WORKLOADS / "await_line.c"))
    target = harness.start(program, pairs, depth, threads, 1, env=env)
    if attach:
        attach(target.pid)
    target.send()
    nanoseconds = figure(target.expect("ns/pair"), "ns/pair")
    harness.end_children()
    return nanoseconds


@functools.cache
def _kernel_headers() -> dict[str, Path]:
    """memleak compiles against kernel headers. Any will do, since it probes only user space."""
    if Path("/lib/modules", os.uname().release, "build").exists():
        return {}
    common = max(Path("/usr/src").glob("linux-headers-*-common"), default=None)
    if common is None:
        harness.lacking("the package linux-headers-amd64")
    merged = harness.new_folder()
    parts = [f"{common}/.", f"{str(common).removesuffix('common')}amd64/."]
    subprocess.run(["cp", "--archive", "--remove-destination", *parts, merged], check=True)
    return {"BCC_KERNEL_SOURCE": merged}


def memleak(*options: object) -> Attach:
    def attach(pid: int) -> harness.Child:
        environment = {"PYTHONUNBUFFERED": 1, **_kernel_headers()}
        command = [harness.need("memleak-bpfcc"), "-p", pid, *options, 1]
        # Its first report is the only sign that the probes are in place.
        return harness.start(*command, ready="outstanding allocations", env=environment)

    return attach


def memtrace(command: str, *options: object) -> Attach:
    return lambda pid: harness.trace(command, pid, *options)
