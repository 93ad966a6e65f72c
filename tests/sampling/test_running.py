"""`memtrace sample` as a long-running program: estimates, workers, signals and saved reports."""

import json
import signal

import pytest
from harness import build, functions, run, start, trace, wait_until

pytestmark = [pytest.mark.ebpf, pytest.mark.ptrace]

EACH_ORDER = 2000 * 1000  # bytes
FINELY = ("--sample-bytes", 16384)


def orders():
    return build("sampling/orders.c")


def sites_in(report, function):
    return [site for site in report["sites"] if function in functions(site["stack"])]


def test_known_totals_fall_within_their_error_bars():
    target = start(orders())
    sampler = trace("sample", target.pid, *FINELY)
    target.ask("keep", "done")
    result = sampler.stop()

    sites = sites_in(result.report, "keep")
    within = [abs(site["live_bytes"] - EACH_ORDER) <= site["error_bytes"] for site in sites]
    assert len(within) == 20
    assert sum(within) >= 14  # fails by chance less than once in 100,000 runs
    assert all(site["error_bytes"] < EACH_ORDER / 3 for site in sites)
    summary = result.report["summary"]
    assert summary["live_bytes"] == pytest.approx(20 * EACH_ORDER, rel=0.12)
    assert summary["allocations"] == pytest.approx(20 * 2000, rel=0.12)
    assert (result.status, result.findings()) == (0, [])


def test_several_processes_and_their_workers_give_one_finding_for_each_stack():
    targets = [start(orders()) for _ in range(2)]
    sampler = trace("sample", *(target.pid for target in targets), *FINELY)
    for target in targets:
        target.ask("lose", "done")
        target.ask("fork 3", "done")
    result = sampler.stop()

    # The workers' copies of the blocks that their parents lost do not count again.
    assert sorted(found["bytes"] for found in result.findings()) == [
        pytest.approx(2 * EACH_ORDER, rel=0.35),
        pytest.approx(6 * EACH_ORDER, rel=0.25),
    ]
    assert {site["verdict"] for site in sites_in(result.report, "lose")} == {"lost"}
    assert len(result.report["processes"]) == 8


def test_a_leak_is_withdrawn_when_the_program_shows_that_it_had_the_pointers():
    target = start(orders())
    sampler = trace("sample", target.pid, *FINELY, "--growth-window", 1)
    target.ask("hide", "done")
    assert "in hide" in sampler.expect("lost", "stderr")
    target.ask("free half", "done")
    sampler.expect("(was lost)", "stderr")
    assert sampler.stop().findings("leak") == []


def test_the_report_is_rewritten_at_each_interval_and_is_never_partial(folder):
    target, saved = start(orders()), folder / "report.json"
    trace("sample", target.pid, "--interval", 0.1, "--json", saved)
    wait_until(saved.exists)
    seen = set()

    def rewritten_thrice():
        seen.add(json.loads(saved.read_text())["summary"]["seconds"])
        return len(seen) > 3

    assert wait_until(rewritten_thrice)


def test_sigusr1_saves_and_goes_on_and_sigterm_saves_and_ends(folder):
    target, saved = start(orders()), folder / "report.json"
    sampler = trace("sample", target.pid, *FINELY, "--json", saved)
    target.ask("keep", "done")
    sampler.signal(signal.SIGUSR1)
    wait_until(saved.exists)
    assert sites_in(json.loads(saved.read_text()), "keep")

    target.ask("lose", "done")
    result = sampler.stop(signal.SIGTERM)
    assert (result.status, result.kinds) == (23, ["leak"])
    assert "in lose" in run("report", saved).stdout
    assert target.finish("keep\n").status == 0


def test_a_launched_program_gets_sigterm_but_not_sigusr1():
    sampler = trace("sample", "--", orders())
    sampler.expect("ready")
    sampler.signal(signal.SIGUSR1)
    wait_until(sampler.report_path.exists)
    sampler.ask("keep", "done")
    assert sampler.stop(signal.SIGTERM).status == 128 + signal.SIGTERM


def test_a_launched_program_runs_on_when_the_duration_is_over():
    sampler = trace("sample", "--duration", 0.2, "--", orders())
    result = sampler.wait()
    assert (result.status, result.report["complete"]) == (0, True)
    sampler.send("keep")
    assert wait_until(lambda: "done" in sampler.stdout)


def test_a_suppressed_leak_is_no_finding(folder):
    (folder / "known.supp").write_text("leak:lose\n")
    options = (*FINELY, "--suppressions", folder / "known.supp")
    result = run("sample", *options, "--", orders(), input="lose\n")
    assert (result.status, result.findings(), result.report["summary"]["suppressed"]) == (0, [], 1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "either the PIDs"),
        (["4194304", "--", "true"], "either the PIDs"),
        (["./server"], "'./server'"),
        (["4194304"], "no process 4194304"),
        (["--sample-bytes", 0, "--", "true"], "--sample-bytes"),
        (["--growth-window", "nan", "--", "true"], "--growth-window"),
        (["--listen", "localhost", "--", "true"], "HOST:PORT"),
        (["--listen", ":65536", "--", "true"], "HOST:PORT"),
    ],
)
def test_bad_usage_gets_one_line(arguments, complaint):
    result = run("sample", *arguments)
    assert (result.status, len(result.stderr.splitlines())) == (125, 1)
    assert complaint in result.stderr


@pytest.mark.root
def test_without_permission_it_names_the_capability():
    result = run("sample", "--", "true", as_user=True)
    assert (result.status, "CAP_SYS_ADMIN" in result.stderr) == (125, True)
