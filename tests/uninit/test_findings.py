"""What `memtrace uninit` finds in real programs, and what it must not."""

import re
import shutil

import pytest
from harness import build, build_text, line_of, run

SOURCE = "uninit/unset.c"


def check(*scenes, options=(), **more):
    return run("uninit", *options, "--", build(SOURCE), *scenes, **more)


def blamed(result):
    """The byte range of each finding, by its line."""
    return {
        next(frame["line"] for frame in found["stacks"]["allocated"]): (
            found["difference"]["start"],
            found["difference"]["end"],
        )
        for found in result.findings("uninitialized")
    }


def lines(**ranges):
    return {line_of(SOURCE, f"@{mark}"): part for mark, part in ranges.items()}


def runs_of(result):
    return int(re.search(r"ran (\d+) times", result.stderr)[1])


def test_a_finding_has_the_stack_the_bytes_and_both_outputs():
    result = check("nonzero", as_user=True)
    assert (result.status, result.stdout) == (23, "no\n")
    assert "several times" in result.stderr.splitlines()[0]
    (found,) = result.findings()
    assert blamed(result) == lines(nonzero=(4, 8))
    assert (
        found["difference"].items() >= {"channel": "stdout", "first": "no", "second": "yes"}.items()
    )
    assert (found["block_size"], found["allocated_by"]) == (32, "malloc")


def test_signs_bits_and_padding_are_found_in_one_go():
    result = check("negative", "positive", "below_zero", "bit", "padding")
    assert blamed(result) == lines(
        negative=(7, 8),
        positive=(7, 8),
        below_zero=(15, 16),
        bit=(29, 30),
        padding=(1, 4),
        twin=(1, 4),
    )
    assert result.report["complete"]


def test_sites_that_matter_only_together():
    result = check("together", "behind")
    assert blamed(result) == lines(one=(3, 4), other=(20, 21), gate=(0, 1), behind=(0, 1))
    assert all("only together" in found["note"] for found in result.findings())


def test_far_into_a_large_block_and_in_the_grown_part_of_one():
    assert blamed(check("far", "grown")) == lines(far=(3000000, 3000001), grown=(2004, 2005))


def test_set_bytes_between_two_ranges_are_left_out():
    (found,) = check("apart").findings()
    assert (found["difference"]["start"], found["difference"]["end"]) == (10, 11)
    assert "byte 90" in found["note"]


@pytest.mark.parametrize(("scene", "told"), [("crash", "signal 11"), ("hang", "hangs")])
def test_a_crash_or_a_hang_is_a_difference(scene, told):
    result = check(scene)
    assert blamed(result).keys() == lines(**{scene: None}).keys()
    assert told in result.findings()[0]["difference"]["second"]


def test_one_stack_among_many_takes_few_runs():
    result = check("one_of_many")
    assert [found["count"] for found in result.findings()] == [1]
    assert runs_of(result) < 45


def test_a_call_with_many_callers_does_not_hide_the_next_site():
    assert blamed(check("all_of_many", "bit")) == lines(leaf=(2, 3), bit=(29, 30))


def test_children_and_libraries_with_addresses_that_move(folder):
    shutil.copy(build("uninit/plugin.c", "-shared", "-fPIC"), folder / "plugin.so")
    # The inner setarch turns address randomization back on.
    script = f"setarch x86_64 env -i PLUGIN=./plugin.so {build(SOURCE)} forked plugin | cat"
    result = run("uninit", "--", "sh", "-c", script, cwd=folder)
    assert blamed(result) == lines(nonzero=(4, 8)) | {line_of("uninit/plugin.c", "@plugin"): (6, 7)}
    assert result.report["complete"]


def test_a_clean_program_runs_five_times_and_keeps_its_status():
    result = run("uninit", "--", "sh", "-c", "echo out; echo err >&2; exit 3")
    assert (result.status, result.stdout, result.stderr.count("err\n")) == (3, "out\n", 1)
    assert result.report["complete"] and not result.findings()
    assert runs_of(result) == 5


def test_the_environment_is_the_same_in_every_run():
    assert (
        run(
            "uninit",
            "--",
            "sh",
            "-c",
            "env; ls /proc/self/fd; grep Sig /proc/self/status | grep -v SigQ",
        ).status
        == 0
    )


def test_a_program_that_is_not_deterministic_is_refused():
    result = run("uninit", "--", "sh", "-c", "echo same; echo pid $$")
    assert result.status == 125
    assert "not deterministic: stdout differs in line 2" in result.stderr
    assert len(set(re.findall(r": pid (\d+)", result.stderr))) == 2
    assert not result.report["complete"]


@pytest.mark.parametrize("noisy", ["$n = 3", "$n -ge 3", "$((n % 2)) = 1 -a $n != 1"])
def test_noise_that_spares_the_control_run_blames_nothing(noisy):
    script = f"echo >>count; n=$(wc -l <count); if [ {noisy} ]; then echo noise; fi"
    result = run("uninit", "--", "sh", "-c", script)
    assert (result.status, result.findings()) == (125, [])
    assert "not deterministic" in result.stderr


def test_programs_without_the_guard_are_never_clean():
    static = build(SOURCE, "-static", "-w")
    refused = run("uninit", "--", static, "nonzero")
    assert (refused.status, refused.stdout) == (125, "")
    assert "statically linked" in refused.stderr
    child = run("uninit", "--", "sh", "-c", f"{static} nonzero; true")
    assert child.status == 24
    assert str(static) in child.report["gaps"][0]


def test_an_allocator_of_its_own_is_a_gap():
    program = build_text("""
        #include <stddef.h>
        static char arena[1 << 20], *next = arena;
        void *malloc(size_t size) { return (next += (size + 15) & -16ul) - ((size + 15) & -16ul); }
        void free(void *block) {}
        int main(void) { return !malloc(8); }""")
    result = run("uninit", "--", program)
    assert result.status == 24
    assert "allocator of its own" in result.report["gaps"][0]


def test_bytes_beyond_the_fill_limit_are_a_gap():
    result = check("far", options=["--fill-limit", "1M"])
    assert (result.status, result.findings()) == (24, [])
    assert "--fill-limit" in result.report["gaps"][0]


def test_commands_that_cannot_run(folder):
    (folder / "text").touch()
    assert run("uninit", "--", "no-such-command").status == 127
    assert run("uninit", "--", folder / "text").status == 126
    late = run("uninit", "--timeout", 0.1, "--", "sleep", 60)
    assert late.status == 125
    assert "--timeout" in late.stderr


def test_new_in_threads_of_a_cxx_program():
    program = build_text(
        """
        #include <cstdio>
        #include <thread>
        struct Cell { int set = 1; int unset; Cell() {} };
        Cell *volatile cells[4];
        int main() {
            std::thread workers[4];
            for (int n = 0; n < 4; n++) workers[n] = std::thread([n] { cells[n] = new Cell; });
            for (int n = 0; n < 4; n++) workers[n].join(), std::printf("%d", !cells[n]->unset);
        }""",
        name="cells.cpp",
    )
    result = run("uninit", "--", program)
    (found,) = result.findings()
    assert (blamed(result), found["allocated_by"]) == ({8: (4, 8)}, "_Znwm")
    assert found["pid"] == result.report["processes"][0]["pid"]
