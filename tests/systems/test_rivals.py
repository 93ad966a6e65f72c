"""A process's own threads race each other to exec, exit, fork and load libraries.

MEMTRACE_TEST_ROUNDS=300 searches for longer.
"""

import os

import harness
import pytest

ROUNDS = int(os.environ.get("MEMTRACE_TEST_ROUNDS", 40))
SEED = 1
DEEDS = {
    "main-thread-ends-among-calls": "ncc",
    "exec-among-calls": "ec",
    "everything": "exfslcn",
}

pytestmark = [pytest.mark.ebpf, pytest.mark.ptrace, pytest.mark.parametrize("deeds", DEEDS)]


def command(deeds):
    return harness.build("systems/rivals.c"), SEED, ROUNDS, DEEDS[deeds]


def assert_truthful(result, stdout, deeds):
    """Nothing is found but the leaks that the program owns up to, and a complete run has all."""
    leaks = result.findings()
    assert set(result.kinds) <= {"leak"}, result.stderr
    assert all(leak["stacks"]["allocated"][0]["function"] == "leak" for leak in leaks), leaks
    found, leaked = sum(leak["count"] for leak in leaks), stdout.count("leaked")
    assert found <= leaked, result.stderr
    if result.report["complete"]:
        sites = [site for site in result.report["sites"] if site["stack"][0]["function"] == "leak"]
        assert sum(site["live_count"] for site in sites) == leaked, result.stderr
        # A child of a threaded process has free memory that is not known to be free.
        assert found == leaked or "f" in DEEDS[deeds], result.stderr


@pytest.mark.parametrize("mode", ["--no-guard", "--guard"])
def test_launch(mode, deeds):
    result = harness.run("run", mode, "--", *command(deeds))
    assert_truthful(result, result.stdout, deeds)


@pytest.mark.parametrize("options", [(), ("--max-pause", 20), ("--inject",)], ids=str)
def test_attach(options, deeds):
    target = harness.start(*command(deeds))
    tracer = harness.trace("attach", *options, target.pid)
    assert target.finish().status == 0
    assert_truthful(tracer.wait(), target.stdout, deeds)
