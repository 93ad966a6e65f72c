"""The target exits, execs or gives its pid to another process while memtrace is at work on it.

Each test stalls memtrace at a few seeded places. MEMTRACE_TEST_PLACES=1000 tries them all.
"""

import functools
import os
import random
import signal
import sys
import time
from pathlib import Path

import harness
import pytest
from gate_checks import await_release, changed_code, gate_mappings

from memtrace.process import procfs

MODES = {
    "attach": ("attach",),
    "running-scan": ("attach", "--max-pause", 20),
    "inject": ("attach", "--inject"),
    "sample": ("sample", "--sample-bytes", 64),
}
TOO_LARGE_FOR_THE_PAUSE_MB = 80
# A target that memtrace has paused cannot act, so it gets no longer than this.
TIME_TO_ACT = 0.1

pytestmark = [pytest.mark.ebpf, pytest.mark.ptrace]


def start_target(mode):
    ballast = [TOO_LARGE_FOR_THE_PAUSE_MB] * (mode == "running-scan")
    return harness.start(harness.build("systems/sound.c"), *ballast)


def spawn_tracer(mode, target, folder, place):
    stalling = sys.executable, harness.PROGRAMS / "systems/stalling.py", folder, place
    return harness.spawn(*MODES[mode], target.pid, "--duration", 0.05, under=stalling)


@functools.cache
def places(mode):
    folder, target = harness.new_folder(), start_target(mode)
    result = spawn_tracer(mode, target, folder, "nowhere").wait()
    assert (result.status, result.kinds) == (0, []), result.stderr
    target.close()
    return sorted(set((folder / "places").read_text().splitlines()))


def stalls(mode, deed, wanted=lambda place: True):
    """Yields a target while memtrace is stalled, and then a function that lets memtrace finish."""
    choice = list(filter(wanted, places(mode)))
    random.Random(f"{mode} {deed}").shuffle(choice)
    for place in choice[: int(os.environ.get("MEMTRACE_TEST_PLACES", 2))]:
        print(place)  # shown on a failure
        folder, target = harness.new_folder(), start_target(mode)
        tracer, stalled = spawn_tracer(mode, target, folder, place), folder / "stalled"
        harness.wait_until(lambda: stalled.exists() or tracer.status is not None)  # noqa: B023
        yield target, functools.partial(finish, tracer, stalled)
        harness.end_children()


def finish(tracer, stalled=None):
    if stalled:
        stalled.unlink(missing_ok=True)
    result = tracer.wait()
    assert "Traceback" not in result.stderr, result.stderr
    if result.status == 125:
        assert result.stderr.count("\n") == 1, result.stderr
        assert any(word in result.stderr for word in ("exited", "ended", "no process", "exec")), (
            result.stderr
        )
        return
    assert result.status in (0, 128 + signal.SIGKILL), result.stderr
    assert result.kinds == [], result.stderr
    report = result.report
    assert not report["complete"] or report["processes"][-1]["scanned"], result.stderr


def give_time(condition):
    deadline = time.monotonic() + TIME_TO_ACT
    harness.wait_until(lambda: condition() or time.monotonic() > deadline)


def assert_unharmed(target):
    await_release(target.pid)
    target.ask("allocate 1000", "done")
    assert changed_code(target.pid) == []
    assert target.finish().status == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("deed", ["exit", "kill"])
def test_the_target_ends(mode, deed):
    for target, let_finish in stalls(mode, deed):
        target.send("exit") if deed == "exit" else target.signal(signal.SIGKILL)
        give_time(lambda: target.status is not None)  # noqa: B023
        let_finish()
        assert target.wait().status == (0 if deed == "exit" else -signal.SIGKILL)


@pytest.mark.parametrize("mode", MODES)
def test_the_target_execs(mode):
    for target, let_finish in stalls(mode, "exec"):
        target.send("exec")
        give_time(lambda: target.stdout.count("ready") == 2)  # noqa: B023
        let_finish()
        target.expect("ready")
        assert_unharmed(target)


@pytest.mark.root
@pytest.mark.parametrize("mode", ["attach", "inject", "sample"])
def test_another_process_gets_the_pid(mode, request):
    if os.getpid() != 1:
        namespace = "unshare", "--pid", "--kill-child", "--mount-proc"
        again = sys.executable, "-B", "-m", "pytest", "-pno:cacheprovider", request.node.nodeid
        result = harness.execute(*namespace, *again, cwd=harness.ROOT, timeout=3600)
        assert result.status == 0, result.stdout
        return

    def is_after_the_seizure(place):
        """Before it, the pid means whichever process has it. A stalled keeper frees no pid."""
        return "Tracer." in place and "Keeper.__init__" not in place

    for target, let_finish in stalls(mode, "reuse", is_after_the_seizure):
        target.close()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(target.pid - 1))
        stranger = start_target(mode)
        assert stranger.pid == target.pid
        let_finish()
        assert procfs.status(stranger.pid)["TracerPid"] == "0"
        assert gate_mappings(stranger.pid) == []
        assert_unharmed(stranger)


def test_an_exec_between_the_seizures_of_two_threads_goes_through():
    """The next seizure waits for the exec, which waits for the tracer to reap a seized thread."""
    programs = map(harness.build, ("systems/exec_when_seized.c", "systems/sound.c"))
    target = harness.start(*programs)
    finish(harness.spawn("attach", target.pid, "--duration", 0.05))
    target.expect("ready")
    assert_unharmed(target)
