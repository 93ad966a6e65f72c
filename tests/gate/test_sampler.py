"""The sampling gate: each block gets one draw, and no free is missed."""

import math
import signal

import pytest
from gate_checks import EVERY_ALLOCATOR, changed_code, site_of, start_every_function
from harness import build, functions, run, trace, wait_until

pytestmark = pytest.mark.ebpf


def sample_a_burst(target, sample_bytes):
    """The stacks are shown to memtrace first, since a burst of unknown ones would be cut short."""
    tracer = trace("sample", "--sample-bytes", sample_bytes, target.pid)
    for _ in range(5):
        target.ask("few", "done")
        tracer.signal(signal.SIGUSR1)
        wait_until(tracer.report_path.exists)
        tracer.report_path.unlink()
    target.ask("", "done")
    return tracer.stop()


@pytest.mark.parametrize("allocator", EVERY_ALLOCATOR)
def test_estimates_hold_through_every_function(allocator):
    target, sites = start_every_function(allocator)
    result = sample_a_burst(target, 1024)

    # A second draw for a nested call would add 78%, and a missed free 100%.
    chance = 1 - math.exp(-256 / 1024)
    deviation = math.sqrt((1 - chance) / chance / 2000)
    estimates = {site: site_of(result.report, site)["live_bytes"] for site in sites}
    assert estimates == pytest.approx(dict.fromkeys(sites, 2000 * 256), rel=5 * deviation)
    assert (result.kinds, changed_code(target.pid)) == ([], [])
    stacks = [functions(site["stack"]) for site in result.report["sites"]]
    assert all(stack[0].startswith(("by_", "aligned")) and "main" in stack for stack in stacks)


def test_no_free_is_missed_when_every_block_is_sampled():
    target, sites = start_every_function(None)
    report = sample_a_burst(target, 1).report
    expected = {"allocations": 4250, "live_bytes": 2000 * 256}
    assert [site_of(report, site) for site in sites] == [expected] * len(sites)


@pytest.mark.parametrize("flags", [(), ("-static",)], ids=["dynamic", "static"])
@pytest.mark.parametrize("case", ["leak_before_main", "leak_in_forked_child", "leak_after_exec"])
def test_a_launched_program_is_sampled_from_its_start_and_through_fork_and_exec(case, flags):
    source = f"../cases/heap/{case}.c"
    result = run("sample", "--sample-bytes", 1, "--", build(source, *flags))
    assert set(result.kinds) == {"leak"}
    assert result.status == 23
