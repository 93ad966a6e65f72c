"""Installing the gate, in both modes: awkward targets, and refusals."""

import os
import signal
from pathlib import Path

import harness
import pytest
from gate_checks import INJECT, SAMPLE, changed_code, gate_mappings
from harness import build, run, start, trace

from memtrace.binary.elf import ElfFile
from memtrace.process import procfs
from memtrace.process.mappings import read_mappings

MEMFD_CREATE, CLOCK_GETTIME, REBOOT = 319, 228, 169
BOTH_MODES = pytest.mark.parametrize("mode", [INJECT, SAMPLE])


def assert_refused(target, mode, reason, **options):
    before = read_mappings(target.pid)
    result = run(*mode, target.pid, **options)
    assert (result.status, result.stderr.count("\n")) == (125, 1), result.stderr
    assert reason in result.stderr
    assert read_mappings(target.pid) == before


def finds_the_leak(target, mode, pid=None):
    tracer = trace(*mode, pid or target.pid)
    target.ask("", "done")
    return tracer.stop().kinds == ["leak"]


@pytest.mark.ptrace
def test_a_handler_returns_into_the_patched_bytes():
    target = start(build("gate/own_allocator.c"))
    target.ask("", "in the handler")
    tracer = trace("attach", "--inject", target.pid)
    target.ask("", "done")
    target.ask("", "in the handler")  # now the fault is in the stub, which outlives the patch
    tracer.stop()
    target.ask("", "done")
    assert (changed_code(target.pid), target.finish().status) == ([], 0)


@pytest.mark.ptrace
def test_a_stopped_process_stays_stopped():
    target = start(build("gate/small_target.c"))
    target.signal(signal.SIGSTOP)
    is_stopped = lambda: procfs.status(target.pid)["State"][0] == "T"  # noqa: E731
    harness.wait_until(is_stopped)
    assert run("attach", "--inject", target.pid, "--duration", 0.01).status == 0
    harness.wait_until(is_stopped)
    target.signal(signal.SIGCONT)
    target.ask("", "done")


@pytest.mark.root
@BOTH_MODES
def test_other_namespaces_and_a_chroot(mode):
    unshare = [harness.need("unshare"), "--pid", "--fork", "--mount", "--net", "--kill-child"]
    target = start(*unshare, build("gate/small_target.c"))
    target.ask("chroot", "done")
    assert finds_the_leak(target, mode, *procfs.children(target.pid))


@pytest.mark.root
def test_a_seccomp_filter_is_judged_by_what_it_forbids():
    inject = ("attach", "--inject")
    for forbidden, name in ((CLOCK_GETTIME, "clock_gettime"), (MEMFD_CREATE, "memfd_create")):
        target = start(build("gate/small_target.c"))
        target.ask(f"forbid {REBOOT}", "done")
        assert name != "memfd_create" or finds_the_leak(target, inject)
        target.ask(f"forbid {forbidden}", "done")
        assert_refused(target, inject, f"seccomp filter forbids {name}")
        assert target.finish().status == 0


@pytest.mark.ptrace
def test_a_filter_that_cannot_be_read_is_refused():
    target = start(build("gate/small_target.c"), as_user=True)
    target.ask(f"forbid {REBOOT}", "done")
    assert_refused(target, ("attach", "--inject"), "might kill it", as_user=True)


@pytest.mark.ptrace
def test_a_filter_that_memtrace_shares_is_accepted():
    program = build("gate/small_target.c")
    target = start(program, program)
    tracer = trace("attach", "--inject", target.pid, under=[program])
    target.ask("", "done")
    assert tracer.stop().kinds == ["leak"]


@pytest.mark.ptrace
def test_a_prologue_that_cannot_move_is_refused():
    target = start(build("gate/own_allocator.c", "-DLOOP"))
    assert_refused(target, ("attach", "--inject"), "jumps back into its first five bytes")


@pytest.mark.parametrize("mode", [INJECT, pytest.param(("attach",), marks=pytest.mark.ebpf)])
def test_code_that_another_tool_patched_is_refused(mode):
    target = start(build("gate/small_target.c"))
    libc = next(m for m in read_mappings(target.pid) if m.path.endswith("/libc.so.6"))
    with Path(f"/proc/{target.pid}/mem").open("r+b") as memory:
        valloc = ElfFile.open(libc.path).symbol("valloc").address
        os.pwrite(memory.fileno(), b"\x90", libc.start + valloc)
    assert_refused(target, mode, "valloc differs")


@pytest.mark.ptrace
def test_a_second_memtrace_is_refused_and_the_first_goes_on():
    target = start(build("gate/small_target.c"))
    first = trace("attach", "--inject", target.pid)
    assert_refused(target, ("attach", "--inject"), "is tracing it")
    target.ask("", "done")
    assert first.stop().kinds == ["leak"]


@BOTH_MODES
def test_a_killed_memtraces_gate_is_used_again(mode):
    target = start(build("gate/small_target.c"))
    trace(*mode, target.pid).stop(signal.SIGKILL)
    target.ask("churn 1000", "done")
    left = gate_mappings(target.pid)
    harness.wait_until(lambda: procfs.status(target.pid)["TracerPid"] == "0")

    assert finds_the_leak(target, mode)
    assert (gate_mappings(target.pid), changed_code(target.pid)) == (left, [])


@BOTH_MODES
def test_an_allocator_that_is_loaded_later_is_a_gap(mode):
    target = start(build("gate/small_target.c"))
    tracer = trace(*mode, target.pid)
    target.ask("load libmimalloc.so", "done")
    (gap,) = tracer.stop().report["gaps"]
    assert "mimalloc" in gap
