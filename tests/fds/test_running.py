"""Old descriptors and rising counts, in a process that goes on running."""

import signal

import pytest
from harness import WORKLOADS, build, functions, spawn, start, trace

from memtrace.capture.guard.library import library_path

RISING = "keeps rising"
QUICK = "--fd-min-life", 0.3


def scenes():
    return build("fds/scenes.c", "-w", "-rdynamic", "-fno-optimize-sibling-calls")


def steady_leak(result):
    (leak,) = result.findings("fd-leak")
    assert {"open_log", "open_log()"} & set(functions(leak["stacks"]["allocated"]))
    assert leak["growth_per_hour"] > 0
    return leak


@pytest.mark.ebpf
@pytest.mark.parametrize("how", ["--no-heap", "--fds", "--inject", "guarded"])
def test_rising_count_is_a_leak_and_a_pool_is_not(how):
    environment = {"LD_PRELOAD": library_path()} if how == "guarded" else {}
    target = start(scenes(), "lower_limit", "leak", "serve", env=environment)
    tracer = trace("attach", target.pid, *QUICK, *[how] * (how != "guarded"))
    target.ask("fill_pool", "done")
    target.ask("leak_steadily", "done")

    assert "open_log" in tracer.expect(RISING, "stderr")
    result = tracer.stop()

    leak = steady_leak(result)
    room = 500 - leak["count"] - 12
    assert leak["seconds_to_limit"] * leak["growth_per_hour"] / 3600 == pytest.approx(room, abs=3)
    assert (leak["path"], result.status, result.report["gaps"]) == ("/dev/zero", 23, [])
    assert target.finish().status == 0


@pytest.mark.ebpf
def test_old_descriptor_gets_one_warning_and_is_no_finding():
    target = start(scenes(), "serve")
    tracer = trace("attach", target.pid, "--no-heap", *QUICK, "--log", "/dev/stderr")
    for scene, last in (("fill_pool", 10), ("leak", 11)):
        target.ask(scene, "done")
        tracer.expect(f"warning: fd {last} (/dev/null)", "stderr")

    result = tracer.stop()

    assert result.stderr.count("warning: fd") == 9
    assert (result.status, result.findings()) == (0, [])
    assert any("8 descriptors stayed open" in note for note in result.report["notes"])


@pytest.mark.ebpf
def test_exit_during_an_attach_reports_what_was_opened_since():
    target = start(scenes(), "fill_pool", "serve")
    tracer = trace("attach", target.pid, "--no-heap")

    target.finish("leak\n")

    (leak,) = tracer.wait().findings()
    assert (leak["count"], "leak" in functions(leak["stacks"]["allocated"])) == (1, True)


@pytest.mark.ebpf
def test_lost_events_are_a_gap_and_blame_nobody():
    target = start(scenes(), "serve")
    tracer = trace("attach", target.pid, "--no-heap")
    tracer.signal(signal.SIGSTOP)
    for scene in ("fill_pool", "churn", "close_all", "burst"):
        target.ask(scene, "done")
    tracer.signal(signal.SIGCONT)

    target.finish()
    result = tracer.wait()

    assert (result.findings(), result.report["complete"]) == ([], False)
    assert result.report["summary"]["lost_events"] > 0


@pytest.mark.parametrize("source", [pytest.param("--no-guard", marks=pytest.mark.ebpf), "--guard"])
def test_launched_server_that_a_signal_ends(source):
    tracer = spawn("run", source, *QUICK, "--fd-grace", 0, "--", scenes(), "leak_steadily", "serve")
    tracer.expect(RISING, "stderr")

    result = tracer.stop(signal.SIGTERM)

    assert steady_leak(result)["path"] == "/dev/zero"
    assert result.status == 128 + signal.SIGTERM


def test_grace_spares_warnings_but_not_the_report_at_exit():
    options = "--guard", "--fd-min-life", 0.05, "--fd-grace", 1
    tracer = spawn("run", *options, "--", scenes(), "leak", "leak_steadily", "serve")
    tracer.expect("warning: fd", "stderr")

    result = tracer.finish()

    assert "warning: fd 3 " not in result.stderr
    assert sorted(leak["path"] for leak in result.findings("fd-leak")) == ["/dev/null", "/dev/zero"]


@pytest.mark.ebpf
def test_service_names_open_log():
    target = start(build(WORKLOADS / "service.cpp"), 60, 100)
    tracer = trace("attach", "--fds", "--no-heap", "--fd-min-life", 1, target.pid)
    tracer.expect(RISING, "stderr")

    assert steady_leak(tracer.stop())["path"] == "/dev/null"


@pytest.mark.root
def test_attach_without_ebpf_is_refused_with_the_reason():
    target = start(scenes(), "serve", as_user=True)

    result = spawn("attach", target.pid, "--inject", "--fds", as_user=True).finish()

    assert (result.status, result.stderr.count("\n")) == (125, 1)
    assert "--fds" in result.stderr
    assert "eBPF" in result.stderr
    assert target.finish().status == 0
