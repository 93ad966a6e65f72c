"""Verdicts on real programs, with the window scaled down to seconds."""

import pytest
from harness import build, functions, start, trace

pytestmark = [pytest.mark.ebpf, pytest.mark.ptrace]

RATE = 8_000_000
QUICKLY = ("--growth-window", 3, "--sample-bytes", 65536)
SHAPES = {"lose", "hoard", "append", "push_back", "request", "cache", "batch", "pool"}


def name(stack):
    return next((function for function in functions(stack) if function in SHAPES), None)


def verdicts(result):
    """Of the largest site in each function."""
    return {name(site["stack"]): site["verdict"] for site in reversed(result.report["sites"])}


def findings(result):
    return {(found["kind"], name(found["stacks"]["allocated"])) for found in result.findings()}


def sample(*shapes):
    target = start(build("sampling/shapes.cpp"), RATE, *shapes)
    return target, trace("sample", target.pid, *QUICKLY)


def test_each_shape_gets_its_verdict():
    target, sampler = sample("lose", "hoard", "request", "cache", "batch")
    assert "in hoard" in sampler.expect("growing (was too-early)", "stderr")
    result = sampler.stop()

    assert findings(result) == {("leak", "lose"), ("growth", "hoard")}
    expected = {"lose": "lost", "hoard": "growing", "cache": "plateau", "request": "churn"}
    assert expected.items() <= verdicts(result).items()
    assert (result.status, result.report["source"], result.report["complete"]) == (23, "gate", True)
    summary = result.report["summary"]
    assert result.findings("growth")[0]["growth_per_hour"] == pytest.approx(3600 * RATE, rel=0.35)
    assert summary["explained_growth_per_hour"] > summary["process_growth_per_hour"] / 2 > 0
    assert target.finish().status == 0


@pytest.mark.parametrize("shape", ["append", "push_back"])
def test_one_buffer_that_only_grows_is_a_finding(shape):
    sampler = trace("sample", *QUICKLY, "--", build("sampling/shapes.cpp"), RATE, shape)
    sampler.expect("growing", "stderr")
    assert findings(sampler.finish()) == {("growth", shape)}


def test_a_pool_that_turns_over_after_a_late_attach_is_no_finding():
    target = start(build("sampling/shapes.cpp"), RATE // 4, "pool")
    sampler = trace("sample", target.pid, *QUICKLY)
    sampler.expect("may only be replacing blocks from before", "stderr")
    result = sampler.stop()
    assert (result.status, result.findings(), verdicts(result)["pool"]) == (0, [], "too-early")


def test_growth_outside_malloc_is_not_passed_over_in_silence():
    _, sampler = sample("map_pages", "cache")
    sampler.expect("allocation sites explain only", "stderr")
    result = sampler.stop()
    summary = result.report["summary"]
    assert summary["explained_growth_per_hour"] < summary["process_growth_per_hour"] / 2
    assert (result.findings(), len(result.report["notes"])) == ([], 1)


def test_a_program_is_judged_on_how_it_ran_and_not_on_its_clean_up():
    sampler = trace("sample", *QUICKLY, "--", build("sampling/shapes.cpp"), RATE, "hoard")
    sampler.expect("growing", "stderr")
    result = sampler.finish()
    assert (result.status, findings(result)) == (23, {("growth", "hoard")})
