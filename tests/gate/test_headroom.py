"""The gate stays within the target's limits on memory."""

import resource

import pytest
from harness import build, run, start, trace

from memtrace.capture.gate.headroom import spare_in_cgroups
from memtrace.process import procfs


def test_each_level_of_both_cgroup_versions_counts(tmp_path):
    files = {
        "a/memory.max": 1000,
        "a/memory.current": 900,
        "a/memory.stat": "anon 700\ninactive_file 200",
        "a/b/memory.max": "max",
        "a/b/memory.current": 10,
        "a/b/memory.stat": "anon 10",
        "memory/c/memory.limit_in_bytes": 500,
        "memory/c/memory.usage_in_bytes": 450,
        "memory/c/memory.stat": "total_inactive_file 5",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(spare_in_cgroups("5:cpu:/a\n4:memory:/c\n0::/a/b\n", tmp_path)) == [55, 300]


@pytest.mark.ptrace
def test_a_tight_limit_on_address_space_is_refused():
    target = start(build("gate/small_target.c"))
    resource.prlimit(target.pid, resource.RLIMIT_AS, (300 << 20, 300 << 20))
    result = run("attach", "--inject", target.pid)
    assert (result.status, "limit on address space" in result.stderr) == (125, True)


@pytest.mark.root
def test_a_target_that_locks_its_memory_does_not_lock_the_gates():
    target = start(build("gate/small_target.c"))
    target.ask("lock", "done")
    for _ in ("a new gate", "the old one"):
        tracer = trace("attach", "--inject", target.pid)
        target.ask("", "done")
        assert tracer.stop().kinds == ["leak"]
    assert procfs.kilobytes(target.pid, "VmHWM") < 10_000
