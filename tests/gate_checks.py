"""What the gate's tests look at in a target."""

import os
from pathlib import Path

import harness
import pytest

from memtrace.process import procfs
from memtrace.process.mappings import read_mappings

INJECT = pytest.param(("attach", "--inject"), id="inject", marks=pytest.mark.ptrace)
SAMPLE = pytest.param(("sample", "--sample-bytes", 64), id="sample", marks=pytest.mark.ebpf)

EVERY_ALLOCATOR = [None, "jemalloc", "tcmalloc", "mimalloc", "static", "musl", "static musl"]


def start_every_function(allocator):
    """Also returns the functions in which it allocates."""
    names = ["malloc", "calloc", "realloc", "memalign", "aligned_alloc", "posix_memalign"]
    words = (allocator or "").split()
    flags, compiler = ["-static"] * ("static" in words), None
    if "musl" in words:
        flags, compiler = [*flags, "-DC_ONLY", "-fno-exceptions"], "musl-gcc"
    else:
        names += ["new", "new_array", "new_nothrow"]
    program = harness.build("gate/every_function.cpp", *flags, compiler=compiler)
    target = harness.start(program, env={} if flags else preloading(allocator))
    return target, [f"by_{name}" for name in names]


def preloading(allocator):
    if not allocator:
        return {}
    found = sorted(Path("/usr/lib/x86_64-linux-gnu").glob(f"lib{allocator}.so.*"))
    return {"LD_PRELOAD": found[0] if found else harness.lacking(f"lib{allocator}")}


def changed_code(pid):
    """The files whose code differs in the process."""
    changed = []
    with Path(f"/proc/{pid}/mem").open("rb") as memory:
        for mapping in read_mappings(pid):
            is_code = "x" in mapping.permissions and Path(mapping.path).is_file()
            if is_code and "libresolv" not in mapping.path:  # stress.cpp keeps unloading that
                expected = Path(mapping.path).read_bytes()[mapping.offset :]
                found = os.pread(memory.fileno(), mapping.end - mapping.start, mapping.start)
                if found[: len(expected)] != expected[: len(found)]:
                    changed.append(mapping.path)
    return changed


def gate_mappings(pid):
    return [(m.start, m.end) for m in read_mappings(pid) if "memfd:memtrace" in m.path]


def await_release(pid):
    def is_free():
        return all(procfs.status(t).get("TracerPid", "0") == "0" for t in procfs.threads(pid))

    harness.wait_until(is_free, "the tracer to let go")


def site_of(report, function):
    """The totals of all sites whose first frame in the program is `function`."""
    sites = [s for s in report["sites"] if function in harness.functions(s["stack"])[:3]]
    return {key: sum(site[key] for site in sites) for key in ("allocations", "live_bytes")}
