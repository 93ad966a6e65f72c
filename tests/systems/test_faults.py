"""A full ring, a full disk or an unusable stderr harms neither the target nor the report."""

import contextlib
import os
import signal

import harness
import pytest
from gate_checks import INJECT, SAMPLE, await_release, changed_code

from memtrace.process import procfs

ATTACH = pytest.param(("attach",), id="attach", marks=pytest.mark.ebpf)
PROBES = pytest.param(("run", "--no-guard"), id="probes", marks=pytest.mark.ebpf)
GUARD = pytest.param(("run", "--guard"), id="guard")
OLD_REPORT = '{"an": "earlier report"}'


@pytest.fixture
def target():
    return harness.start(harness.build("systems/sound.c"))


@pytest.fixture
def full_disk(folder):
    """Holds report.json, and has no room for more."""
    if harness.execute("mount", "-t", "tmpfs", "-o", "size=64k", "full", folder).status:
        harness.lacking("permission to mount a tmpfs")
    try:
        (folder / "report.json").write_text(OLD_REPORT)
        with contextlib.suppress(OSError):
            (folder / "filler").write_bytes(bytes(1 << 16))
        yield folder
    finally:
        harness.execute("umount", "--lazy", folder)


def assert_unharmed(target):
    await_release(target.pid)
    target.ask("allocate 1000", "done")
    assert changed_code(target.pid) == []


@pytest.mark.ebpf
def test_a_full_ring_under_sample_is_a_gap_and_no_finding(target):
    tracer = harness.trace("sample", target.pid)
    target.ask("allocate 100 4000000", "done")
    tracer.signal(signal.SIGSTOP)
    target.ask("allocate 130000 4000000", "done")
    tracer.signal(signal.SIGCONT)
    target.ask("allocate 30 4000000", "done")
    result = tracer.stop()
    assert (result.status, result.kinds, result.report["complete"]) == (0, [], False)
    assert result.report["summary"]["lost_events"] > 0
    assert_unharmed(target)


@pytest.mark.root
@pytest.mark.parametrize("mode", [PROBES, GUARD])
def test_a_full_disk_keeps_the_old_report_and_the_findings_are_still_printed(mode, full_disk):
    program = harness.build(harness.ROOT / "tests/cases/heap/leak_list.c", "-w")
    saved = "--json", full_disk / "report.json", "--html", full_disk / "report.html"
    everything_there = {"TMPDIR": full_disk, "XDG_CACHE_HOME": full_disk}
    result = harness.run(*mode, *saved, "--", program, env=everything_there, cwd=full_disk)
    assert result.status == 125, result.stderr
    assert result.stderr.count("No space left on device") == 2
    assert "leak_list.c:" in result.stderr and "Traceback" not in result.stderr
    assert (full_disk / "report.json").read_text() == OLD_REPORT
    assert {path.name for path in full_disk.iterdir() if path.is_file()} == {
        "filler",
        "report.json",
    }


@pytest.mark.root
@pytest.mark.ebpf
def test_sampling_goes_on_past_a_full_disk(target, full_disk):
    tracer = harness.trace("sample", target.pid, "--json", full_disk / "report.json")
    tracer.signal(signal.SIGUSR1)
    tracer.expect("No space left on device", "stderr")
    assert (full_disk / "report.json").read_text() == OLD_REPORT
    (full_disk / "filler").write_bytes(b"")
    result = tracer.stop()
    assert (result.status, result.kinds) == (0, [])
    assert_unharmed(target)


@pytest.mark.parametrize(
    ("mode", "redirection"),
    [
        pytest.param(*mode.values, redirection, id=f"{mode.id}-{name}", marks=mode.marks)
        for mode, name, redirection in (
            (ATTACH, "closed", "<&- >&- 2>&-"),
            (INJECT, "closed", "<&- >&- 2>&-"),
            (SAMPLE, "closed", "<&- >&- 2>&-"),
            (ATTACH, "full", "2>/dev/full"),
        )
    ],
)
def test_an_unusable_stderr_costs_only_the_messages(mode, redirection, target):
    shell = "sh", "-c", f'exec "$@" {redirection}', "sh"
    result = harness.run(*mode, target.pid, "--duration", 0.05, under=shell)
    assert (result.status, result.kinds, result.report["complete"]) == (0, [], True)
    assert_unharmed(target)


@pytest.mark.parametrize("mode", [ATTACH, INJECT, SAMPLE])
def test_a_stderr_that_nobody_reads_never_holds_the_target(mode, target):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while os.write(writer, bytes(4096)):
            pass
    os.set_blocking(writer, True)
    tracer = harness.spawn(*mode, target.pid, stderr=writer)
    os.close(writer)
    harness.wait_until(lambda: procfs.read(tracer.pid, "syscall").startswith(b"1 0x2 "))
    target.ask("exec", "ready")
    target.ask("allocate 1000", "done")
    os.close(reader)
    result = tracer.stop()
    assert (result.status, result.kinds) == (0, [])
    assert_unharmed(target)


@pytest.mark.ptrace
@pytest.mark.parametrize("mode", [PROBES, GUARD])
def test_threads_that_run_past_their_exit_stops_still_hold_their_blocks(mode):
    result = harness.run(*mode, "--", harness.build("systems/exit_in_a_storm.c"), 150)
    assert (result.status, result.kinds, result.report["complete"]) == (0, [], True)


@pytest.mark.parametrize("mode", [GUARD, INJECT])
def test_the_ring_of_a_child_goes_with_it(mode, target):
    if mode[0] == "run":
        tracer = target = harness.spawn(*mode, "--", *target.command)
    else:
        tracer = harness.trace(*mode, target.pid)
    for _ in range(20):
        target.ask("fork", "done")
    assert procfs.read(tracer.pid, "maps").count(b"/memfd:") < 8
    target.finish()
    assert tracer.wait().kinds == []


@pytest.mark.ptrace
@pytest.mark.parametrize("mode", [PROBES, GUARD])
def test_a_thread_or_child_whose_parent_is_killed_in_mid_call_is_not_left_stopped(mode):
    result = harness.run(*mode, "--", harness.build("systems/exit_while_forking.c"), 60)
    assert (result.stdout, result.kinds) == ("done\n", [])
    assert result.status == (0 if result.report["complete"] else 24)


@pytest.mark.ebpf
def test_many_children_on_perf_events_get_one_hint():
    command = harness.build("systems/scale.c"), "children", 6
    result = harness.run("--no-guard", "--", *command, env={"MEMTRACE_UPROBES": "perf"})
    assert result.stderr.count("--guard has no such cost") == 1
    assert result.kinds == ["leak"]
