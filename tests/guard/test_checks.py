"""What `run --guard` and `run --fence` find, beyond tests/cases."""

import signal

import pytest
from harness import build, build_text, functions, run

ERRORS = "guard/errors.c"


def check(error, *options, size=24, **more):
    return run("run", "--guard", *options, "--", build(ERRORS, "-w"), error, size, **more)


@pytest.mark.parametrize(
    ("error", "size", "kind", "offset"),
    [
        ("overflow", 0, "overflow", 0),
        ("overflow", 3_000_001, "overflow", 3_000_001),
        ("underflow", 3_000_000, "underflow", -1),
        ("write_freed", 3_000_000, "use-after-free", 1_500_000),
        ("write_freed_then_churn", 24, "use-after-free", 12),
        ("overflow_then_exec", 24, "overflow", 24),
    ],
)
def test_an_error_has_its_size_offset_thread_and_stack(error, size, kind, offset):
    result = check(error, size=size)
    (finding,) = result.findings()
    assert (finding["kind"], finding["block_size"], finding["offset"]) == (kind, size, offset)
    assert finding["thread"] == finding["pid"]
    assert 0 < finding["time"] < 60
    assert error in functions(finding["stacks"]["allocated"])
    assert (result.status, result.stdout) == (23, "done\n")


@pytest.mark.parametrize(
    ("kind", "length"), [("overflow", 300), ("overflow", 200_000), ("underflow", 0)]
)
def test_one_long_write_is_one_error_of_the_block_that_it_began_at(kind, length):
    (finding,) = check(f"long_{kind}", size=length).findings()
    assert (finding["kind"], finding["count"], finding["block_size"]) == (kind, 1, 17)


@pytest.mark.parametrize("length", [24, 300])
def test_redzones_are_checked_after_a_crash(length):
    result = check("overflow_then_crash", size=length)
    assert (result.kinds, result.status) == (["overflow"], 128 + signal.SIGABRT)
    assert result.findings()[0]["count"] == 1


def test_delete_of_an_array_with_a_cookie_is_a_mismatch_and_no_leak():
    source = """
        struct Item { ~Item() { asm volatile(""); } int value; };
        Item *volatile items;
        int main() { items = new Item[5]; delete items; }
    """
    program = build_text(source, "-w", name="cookie.cpp")
    assert run("run", "--guard", "--", program).kinds == ["mismatched-free"]


@pytest.mark.parametrize(("error", "byte"), [("ring", 0), ("ring", 0x41), ("record", 0)])
def test_trampling_the_guard_is_a_finding(error, byte):
    result = check(f"trample_{error}", size=byte)
    assert error in result.findings("overflow")[0]["note"]
    assert (result.status, result.stdout) == (23, "done\n")


@pytest.mark.parametrize(
    ("option", "error", "size", "kind"),
    [
        ("--fence-below", "read_before", 24, "underflow"),
        ("--fence-below", "overflow", 24, "overflow"),
        ("--fence", "underflow", 24, "underflow"),
        ("--fence", "read_freed", 3_000_000, "use-after-free"),
        ("--fence", "overflow", 3_000_000, "overflow"),
        ("--fence", "blocked_signals", 24, "use-after-free"),
    ],
)
def test_fences(option, error, size, kind):
    result = check(error, option, size=size)
    assert (result.kinds, result.stdout) == ([kind], "done\n")


def test_fence_every_fences_its_share():
    (finding,) = check("many_reads", "--fence-every", 10).findings()
    assert 120 < finding["count"] < 280


def test_a_child_of_vfork_leaves_its_parents_handler_alone():
    source = """
        #include <signal.h>
        #include <unistd.h>
        static void leave(int number) { _exit(7); }
        int main(void) {
            signal(SIGSEGV, leave);
            if (!vfork()) _exit(!signal(SIGSEGV, SIG_DFL));
            return *(volatile int *)8;
        }
    """
    assert run("run", "--fence", "--", build_text(source, "-w")).status == 7


def test_a_block_that_is_moving_at_exit_still_holds_its_pointers():
    source = """
        #include <pthread.h>
        #include <stdlib.h>
        void **volatile table;
        volatile int moves;
        void *move(void *unused) {
            for (;; moves++) table = realloc(table, moves % 2 ? 900000 : 300000);
        }
        int main(void) {
            pthread_t thread;
            table = calloc(1, 300000);
            table[5] = malloc(8);
            pthread_create(&thread, NULL, move, NULL);
            while (moves < 20) ;
        }
    """
    for _ in range(3):
        assert run("run", "--guard", "--", build_text(source)).kinds == []


def test_a_fault_elsewhere_kills_the_program_as_usual():
    result = check("null_pointer", "--fence")
    assert (result.kinds, result.status) == ([], 128 + signal.SIGSEGV)


def test_without_guard_markers_fences_work_and_leave_mappings_to_spare():
    older_kernel = [build("guard/sandbox.c"), "markers"]
    assert check("read_freed", "--fence", under=older_kernel).kinds == ["use-after-free"]
    result = check("many_blocks", "--fence", under=older_kernel)
    assert (result.status, result.stdout) == (0, "done\n")


@pytest.mark.parametrize("option", ["--max-allocation", "--heap-limit"])
def test_limits(option):
    result = check("leak", option, "1M", "--fail-on", "limit", size=2 << 20)
    (finding,) = result.findings("limit")
    assert (finding["count"], finding["block_size"]) == (1, 2 << 20)
    assert "leak" in functions(finding["stacks"]["allocated"])
    assert (result.status, result.stdout) == (23, "done\n")


def test_halt_raises_a_signal_and_the_error_is_still_reported():
    result = check("double_free", "--halt")
    assert (result.kinds, result.status) == (["double-free"], 128 + signal.SIGTRAP)
    assert result.stdout == ""


def test_options_win_over_the_variable():
    settings = {"MEMTRACE_GUARD": "fill-new-byte=1,redzone-byte=2"}
    result = check("show_fills", "--redzone-byte=0x33", "--no-fill-freed", env=settings)
    assert result.stdout == "new 1, redzone 33, freed 1\ndone\n"


def test_a_misspelt_setting_is_refused_before_the_program_starts():
    result = check("leak", env={"MEMTRACE_GUARD": "quarantin=1M"})
    assert (result.status, result.stdout) == (125, "")
    assert "'quarantin'; did you mean quarantine?" in result.stderr


@pytest.mark.parametrize(
    ("options", "rounds"),
    [([], 30000), (["--quarantine=0", "--redzone-before=48"], 10000), (["--fence-every=3"], 4000)],
)
def test_a_correct_program_under_stress_has_no_finding(options, rounds):
    result = run("run", "--guard", *options, "--", build("guard/stress.c"), len(options), rounds)
    summary = result.report["summary"]
    assert (result.kinds, result.status, result.stdout) == ([], 0, "done\n"), result.stderr
    assert summary["allocations"] > 4 * rounds
    assert summary["live_count"] < 10  # an event out of order would leave a block behind
