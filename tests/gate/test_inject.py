"""`attach --inject`: what it records, and how it copes with a target that outruns it."""

import signal
from contextlib import closing

import harness
import pytest
from gate_checks import (
    EVERY_ALLOCATOR,
    await_release,
    changed_code,
    preloading,
    site_of,
    start_every_function,
)
from harness import build, functions, start, trace
from test_cases import build as build_case
from test_cases import check, header

from memtrace.capture.gate.program import load_program, named
from memtrace.process.mappings import read_mappings
from memtrace.process.memory import Memory

pytestmark = pytest.mark.ptrace

OFF, ON = 0, 2
CASES = [
    *("double_free_across_threads.c", "double_free_by_realloc.c", "invalid_free_interior.c"),
    *("leak_after_bad_alloc.cpp", "leak_after_exec.c", "leak_failed_realloc.c"),
    *("leak_in_coroutine.c", "leak_in_forked_child.c", "leak_pvalloc.c", "leak_unloaded_library.c"),
    *("stack_signal_handler.c", "clean_fork_while_threads_allocate.c"),
]


def run_case(name, *options, env=None):
    source = harness.ROOT / "tests" / "cases" / "heap" / name
    fields = header(source)
    program = build_case(source, fields)
    waiter = build("gate/wait_for_attach.c", "-shared", "-fPIC")
    preload = f"{(env or {}).get('LD_PRELOAD', '')} {waiter}"
    target = start(program, cwd=program.parent, env={"LD_PRELOAD": preload, "WAIT_FOR_ATTACH": 1})
    tracer = trace("attach", target.pid, *options)
    return source, fields, target.finish("\n"), tracer.wait()


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_its_findings(name):
    source, fields, _, result = run_case(name, "--inject")

    findings = result.findings()
    explained = [match for each in fields["expect"] for match in check(each, findings, source)]
    assert [finding for finding in findings if finding not in explained] == []
    assert (result.report["source"], result.report["summary"]["lost_events"]) == ("gate", 0)


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc"])
def test_an_allocators_own_new_throws_through_the_gate(allocator):
    *_, target, result = run_case("leak_after_bad_alloc.cpp", "--inject", env=preloading(allocator))
    assert (target.status, target.stdout) == (0, "ready\nhandler 1, caught 1, null 1\n")
    assert site_of(result.report, "lose()") == {"allocations": 1, "live_bytes": 48}
    assert set(result.kinds) <= {"leak"}


@pytest.mark.parametrize("allocator", EVERY_ALLOCATOR)
def test_each_call_counts_once(allocator):
    target, sites = start_every_function(allocator)
    tracer = trace("attach", "--inject", target.pid)
    target.ask("", "done")
    result = tracer.stop()

    expected = {"allocations": 4000, "live_bytes": 2000 * 256}
    assert {site: site_of(result.report, site) for site in sites} == dict.fromkeys(sites, expected)
    assert (result.kinds, changed_code(target.pid)) == ([], [])
    stacks = [functions(site["stack"]) for site in result.report["sites"]]
    assert all(stack[0].startswith(("by_", "aligned")) and "main" in stack for stack in stacks)


@pytest.mark.parametrize("work", ["coroutines", "threads", "signals"])
def test_hard_stacks_leave_the_target_and_the_ring_whole(work):
    target = start(build("gate/small_target.c"))
    tracer = trace("attach", "--inject", target.pid)
    target.ask(work, "done")
    result = tracer.stop()

    assert [functions(f["stacks"]["allocated"])[0] for f in result.findings()] == ["lose"]
    assert result.report["complete"]
    if work == "signals":
        handled = int(target.stdout.split()[2])
        assert site_of(result.report, "allocate_in_handler")["allocations"] == handled + 1
    assert target.finish().status == 0


def gate_state(pid):
    program = load_program("recorder")
    (gate,) = named(read_mappings(pid), program.name)
    with closing(Memory(pid)) as memory:
        return memory.read(gate.start + program.offset("gate_filter"), 1)[0]


def test_a_stopped_memtrace_loses_events_but_neither_holds_the_target_nor_misjudges():
    pairs = 2_000_000
    target = start(build("gate/small_target.c"))
    tracer = trace("attach", "--inject", target.pid)
    tracer.signal(signal.SIGSTOP)
    target.ask(f"churn {pairs}", "done")
    assert gate_state(target.pid) == OFF
    tracer.signal(signal.SIGCONT)
    harness.wait_until(lambda: gate_state(target.pid) == ON)
    target.ask("", "done")
    result = tracer.stop()

    summary = result.report["summary"]
    assert summary["lost_events"] > pairs
    assert summary["lost_events"] + summary["allocations"] + summary["frees"] == 2 * pairs + 2
    assert ([leak["count"] for leak in result.findings()], result.report["complete"]) == (
        [1],
        False,
    )


def test_an_ordinary_user_needs_no_ebpf():
    target = start(build("gate/small_target.c"), as_user=True)
    tracer = trace("attach", "--inject", target.pid, as_user=True)
    target.ask("", "done")
    result = tracer.stop()
    assert (result.status, result.kinds, result.report["complete"]) == (23, ["leak"], True)


@pytest.mark.root
def test_plain_attach_without_ebpf_names_the_option_and_injects_nothing():
    target = start(build("gate/small_target.c"), as_user=True)
    result = harness.run("attach", target.pid, as_user=True)
    assert (result.status, changed_code(target.pid)) == (125, [])
    assert "--inject" in result.stderr


@pytest.mark.ebpf
def test_plain_attach_removes_the_gate_of_a_killed_memtrace():
    target = start(build("gate/small_target.c"))
    trace("attach", "--inject", target.pid).stop(signal.SIGKILL)
    await_release(target.pid)
    assert changed_code(target.pid)

    tracer = trace("attach", target.pid)
    target.ask("", "done")
    assert (tracer.stop().kinds, changed_code(target.pid)) == (["leak"], [])


def test_a_pool_and_the_heap_beneath_it_are_both_recorded():
    target = start(build("gate/pool.cpp"))
    pool = "pool_get:size pool_put:ptr"
    tracer = trace("attach", "--inject", "--allocator", pool, target.pid)
    target.ask("", "done")
    result = tracer.stop()
    assert [(finding["kind"], finding["bytes"]) for finding in result.findings()] == [("leak", 24)]
    assert result.report["summary"]["frees"] >= 200
