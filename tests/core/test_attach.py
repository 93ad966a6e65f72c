import os
import random
import signal
from pathlib import Path

import pytest
from harness import WORKLOADS, build, build_text, functions, run, spawn, start, trace, wait_until

from memtrace.process import procfs

pytestmark = [pytest.mark.ebpf, pytest.mark.ptrace]


@pytest.fixture
def target():
    return start(build("core/puppet.c", "-w"))


@pytest.fixture(params=["multi", "perf"])
def links(request):
    return {"MEMTRACE_UPROBES": request.param}


def tell(target, *lines):
    return [target.ask(line, "done") for line in lines][-1]


def is_untouched(pid):
    states = [procfs.status(thread) for thread in procfs.threads(pid)]
    return all(each["TracerPid"] == "0" and each["State"][0] in "RSD" for each in states)


def test_only_blocks_seen_allocated_are_judged_and_earlier_ones_are_roots(target, links):
    tracer = trace("attach", target.pid, env=links)
    tell(target, "keep", "leak", "lose earlier", "hand to epoll")
    result = tracer.stop()
    (leak,) = result.findings()
    assert (leak["kind"], leak["count"], leak["bytes"], leak["probable"]) == (
        "leak",
        10,
        1000,
        False,
    )
    assert functions(leak["stacks"]["allocated"])[:2] == ["leak", "serve"]
    assert result.report["sites"][0]["holder"] == {"root": "global", "name": "kept"}
    assert result.status == 23 and result.report["complete"]
    assert is_untouched(target.pid)


def test_freeing_a_block_from_before_is_no_finding(target):
    tracer = trace("attach", target.pid)
    tell(target, "free earlier")
    assert target.finish().status == 0
    result = tracer.wait()
    assert (result.status, result.kinds, result.report["complete"]) == (0, [], True)


@pytest.mark.parametrize(
    ("order", "kind", "region"),
    [
        ("free twice", "double-free", None),
        ("free inside", "invalid-free", "block"),
        ("free stack", "invalid-free", "stack"),
    ],
)
def test_certain_bad_frees_are_found_after_a_late_attach(target, order, kind, region):
    tracer = trace("attach", target.pid)
    target.send(order)
    (finding,) = tracer.wait().findings()
    assert (finding["kind"], finding.get("region")) == (kind, region)


def test_forks_and_execs_are_followed_and_older_children_named(target, links):
    tell(target, "start a child")
    tracer = trace("attach", target.pid, env=links)
    tell(target, "fork and leak", "exec and leak", "vfork")
    result = tracer.stop()
    assert [(found["kind"], found["count"]) for found in result.findings()] == [("leak", 10)] * 2
    assert len({target.pid, *(found["pid"] for found in result.findings())}) == 3
    assert f"not traced: {procfs.children(target.pid)[0]}" in result.stderr


@pytest.mark.parametrize("when", ["before", "after"])
def test_tracing_outlives_the_main_thread(target, links, when):
    def end_main_thread():
        target.send("end the main thread")
        wait_until(lambda: procfs.status(target.pid)["State"][0] == "Z")

    if when == "before":
        end_main_thread()
    tracer = trace("attach", target.pid, "--max-pause", 2000, env=links)
    if when == "after":
        end_main_thread()
    tell(target, "leak")
    assert [found["count"] for found in tracer.stop().findings()] == [10]


def test_epoll_wait_is_never_interrupted(target):
    tell(target, "epoll", "block signals")
    tracer = trace("attach", target.pid)
    for ignored in (signal.SIGWINCH, signal.SIGCHLD, signal.SIGURG):
        target.signal(ignored)
    tell(target, "leak")
    assert tracer.stop().kinds == ["leak"]
    assert "interrupted=0" in tell(target, "nothing")


def test_an_epoll_timeout_comes_despite_a_stream_of_ignored_signals(target):
    tracer = trace("attach", target.pid)
    tell(target, "epoll with a timeout", "block signals")

    def has_timed_out():
        target.signal(signal.SIGWINCH)
        return "timeouts=0" not in tell(target, "nothing")

    wait_until(has_timed_out, timeout=20)
    assert "interrupted=0" in tell(target, "nothing")
    assert tracer.stop().status == 0


def test_a_heap_too_large_for_the_pause_gives_probable_leaks(target):
    tell(target, "grow")
    tracer = trace("attach", target.pid, "--max-pause", 60)
    tell(target, "leak")
    result = tracer.stop()
    assert [(found["count"], found["probable"]) for found in result.findings()] == [(10, True)]
    assert result.status == 0


def test_lost_events_are_counted_and_cause_no_finding(target):
    tracer = trace("attach", target.pid)
    tracer.signal(signal.SIGSTOP)
    tell(target, "churn", "fork")  # nor does a suspended memtrace stall it
    tracer.signal(signal.SIGCONT)
    tell(target, "keep")
    result = tracer.stop()
    assert result.report["summary"]["lost_events"] > 0
    assert (result.kinds, result.report["complete"]) == ([], False)
    assert "events were lost" in result.stderr


def test_busy_threads_cause_no_finding(target):
    tell(target, *["churn in a thread"] * 3)
    result = run("attach", target.pid, "--duration", 0.3)
    assert (result.status, result.kinds) == (0, [])
    assert result.report["summary"]["allocations"] > 0


@pytest.mark.parametrize("seed", range(4))
def test_the_target_runs_on_after_sigkill(target, seed):
    choices = random.Random(seed)
    tell(target, "churn in a thread", "epoll")
    tracer = spawn("attach", target.pid, "--duration", 0.05)
    keeper = wait_until(lambda: int(procfs.status(target.pid)["TracerPid"]))
    for _ in range(choices.randrange(8)):
        tell(target, choices.choice(["fork", "nothing", "exec and leak"]))
    tracer.signal(signal.SIGKILL)
    if seed % 2 and procfs.status(target.pid)["TracerPid"] == str(keeper):
        os.kill(keeper, signal.SIGKILL)
    wait_until(lambda: is_untouched(target.pid))
    tell(target, "fork")
    assert target.finish().status == 0


def test_attach_ends_with_its_target_though_a_child_lives_on(target):
    tracer = trace("attach", target.pid)
    tell(target, "start a child")
    target.finish()
    assert tracer.wait().status == 0


def test_a_stopped_process_stays_stopped(target):
    target.signal(signal.SIGSTOP)
    wait_until(lambda: procfs.status(target.pid)["State"][0] == "T")
    assert run("attach", target.pid, "--duration", 0.1).status == 0
    wait_until(lambda: procfs.status(target.pid)["State"][0] == "T")
    target.signal(signal.SIGCONT)
    assert target.finish().status == 0


def test_a_second_tracer_is_refused(target):
    trace("attach", target.pid)
    result = run("attach", target.pid)
    assert result.status == 125 and "(memtrace) is tracing it" in result.stderr


def test_the_service_has_one_leak():
    service = start(build(WORKLOADS / "service.cpp"), 60, 20000)
    (leak,) = run("attach", service.pid, "--duration", 1).findings()
    first = leak["stacks"]["allocated"][0]
    assert "malloc(2048)" in Path(first["file"]).read_text().splitlines()[first["line"] - 1]


def test_a_second_mapping_of_the_programs_code_does_not_claim_its_neighbours():
    source = """
        #include <fcntl.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <sys/mman.h>
        char large[64 << 20];
        int main(void) {
            void *volatile earlier = malloc(1 << 20);
            mmap(0, 1 << 16, PROT_READ | PROT_EXEC, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY), 4096);
            puts("ready");
            fflush(stdout);
            getchar();
            free(earlier);
        }"""
    target = start(build_text(source))
    tracer = trace("attach", target.pid)
    target.finish()
    assert tracer.wait().kinds == []
