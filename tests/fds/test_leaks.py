"""What a launched program leaves open, under eBPF and under the guard."""

import re
import zipfile

import pytest
from harness import PROGRAMS, build, build_text, execute, functions, need, run

PROBES = pytest.param(["--no-guard", "--fds"], marks=pytest.mark.ebpf, id="probes")
NO_HEAP = pytest.param(["--no-guard", "--no-heap"], marks=pytest.mark.ebpf, id="no-heap")
GUARD = pytest.param(["--guard", "--fds"], id="guard")
both_sources = pytest.mark.parametrize("mode", [NO_HEAP, GUARD])


def scenes():
    return build("fds/scenes.c", "-w", "-rdynamic", "-fno-optimize-sibling-calls")


def play(mode, *names, **options):
    return run("run", *mode, "--", scenes(), *names, **options)


def openers(result):
    """The count of leaks by the scene that opened them."""
    counts = {}
    for leak in result.findings("fd-leak"):
        frames = [f for f in leak["stacks"]["allocated"] if (f["file"] or "").endswith("scenes.c")]
        name = next((name for name in functions(frames) if name != "open_null"), None)
        counts[name] = counts.get(name, 0) + leak["count"]
    return counts


def assert_clean(result):
    assert (result.status, result.findings(), result.report["gaps"]) == (0, [], []), result.stderr


@pytest.mark.parametrize("mode", [PROBES, GUARD])
def test_every_kind_has_its_line_and_its_path(mode):
    lines = (PROGRAMS / "fds/every_kind.c").read_text().splitlines()
    marks = {n: m for n, line in enumerate(lines, 1) if (m := re.search(r"// (\d+) (.*)", line))}

    result = run("run", *mode, "--", build("fds/every_kind.c", "-w"))

    paths = {}
    for leak in result.findings("fd-leak"):
        stack = leak["stacks"]["allocated"]
        line = next(f["line"] for f in stack if (f["file"] or "").endswith("every_kind.c"))
        paths.setdefault(line, []).extend(each["path"] for each in leak["descriptors"])
        assert (leak["path"], leak["count"]) == (
            leak["descriptors"][0]["path"],
            len(leak["descriptors"]),
        )
    assert {n: len(paths[n]) for n in paths} == {n: int(mark[1]) for n, mark in marks.items()}
    for line, mark in marks.items():
        assert [path for path in paths[line] if not re.fullmatch(mark[2], path)] == []
    every = [each for leak in result.findings("fd-leak") for each in leak["descriptors"]]
    times = [each["opened"] for each in sorted(every, key=lambda each: each["serial"])]
    assert times == sorted(times)
    assert len({each["serial"] for each in every}) == len(every)
    assert (result.status, result.report["gaps"]) == (23, [])


@pytest.mark.parametrize(
    ("kinds", "pattern"),
    [("sockets", "tcp|udp|unix"), ("pipes,other", "pipe|anon_inode|/memfd|pidfd")],
)
def test_kinds(kinds, pattern):
    result = run("run", "--guard", "--fd-kinds", kinds, "--", build("fds/every_kind.c", "-w"))

    paths = [leak["path"] for leak in result.findings("fd-leak")]
    assert len(paths) >= 8
    assert all(re.match(pattern, path) for path in paths)


@both_sources
def test_closed_or_inherited_is_clean(mode):
    names = "unshare_table", "fail", "close_unseen", "fork_and_wait"
    assert_clean(play(mode, *names, under=["sh", "-c", 'exec "$@" 3</dev/null', "sh"]))
    assert_clean(play(mode, "close_all", "exec_rest"))


@both_sources
def test_each_leak_is_reported_once_by_the_process_that_opened_it(mode):
    names = "exec_rest", "leak", "fork_and_wait", "leak_in_child", "leak_around_vfork"

    result = play(mode, *names)

    assert openers(result) == {"leak": 1, "leak_in_child": 1, "leak_around_vfork": 1}
    assert {leak["path"] for leak in result.findings()} == {"/dev/null"}
    assert len({leak["pid"] for leak in result.findings()}) == 2
    assert result.report["gaps"] == []


@both_sources
def test_threads_that_race_for_numbers_and_outlive_main(mode):
    result = play(mode, "race", "burst", "leak_after_main")

    assert openers(result) == {"leak_now_and_then": 100, "burst": 900, "leak": 1}
    assert (len(result.findings("fd-leak")), result.report["gaps"]) == (3, [])


@pytest.mark.ebpf
def test_descriptor_from_no_seen_call_is_a_finding_without_a_stack():
    result = play(["--no-heap"], "share_table")

    (leak,) = result.findings()
    assert (leak["stacks"]["allocated"], leak["count"], result.status) == ([], 1, 23)
    assert leak["path"].startswith("pipe:")


def test_descriptor_that_the_guard_did_not_see_is_a_gap():
    result = play(["--guard", "--fds"], "leak_unseen")

    assert (result.findings(), result.status) == ([], 24)
    assert "did not see who opened 1 descriptor (pipe:" in result.report["gaps"][0]


@pytest.mark.root
@both_sources
def test_syslogs_socket_is_no_leak(mode):
    assert_clean(play(mode, "use_syslog"))


@pytest.mark.ebpf
def test_library_that_is_being_loaded_at_exit_is_no_leak():
    assert_clean(run("run", "--fds", "--no-guard", "--", build("fds/loading_at_exit.c")))


@pytest.mark.ebpf
def test_program_that_handles_the_hold_signal_never_gets_it():
    result = play(["--no-heap"], "handle_urgent", "leak", "leak_in_child")

    assert openers(result) == {"leak": 1, "leak_in_child": 1}
    assert [process["exit_status"] for process in result.report["processes"]] == [0, 0]


@both_sources
def test_libraries_that_took_turns_at_one_address(mode):
    text = "#include <unistd.h>\nvoid NAME(void) { dup(0); }\nvoid enter(void) { NAME(); }"
    flags = "-w", "-O0", "-shared", "-fPIC"
    plugins = {name: build_text(text, f"-DNAME=in_{name}", *flags) for name in ("FIRST", "SECOND")}

    result = play(mode, "leak_in_plugins", env=plugins)

    stacks = [functions(leak["stacks"]["allocated"]) for leak in result.findings("fd-leak")]
    assert sorted(stack[stack.index("enter") - 1] for stack in stacks) == ["in_FIRST", "in_SECOND"]


def test_system_programs_leaks_are_findings_only_on_request():
    script = "/bin/sh -c 'exec 7</dev/null'; true"

    lenient = run("run", "--guard", "--no-heap", "--", "/bin/sh", "-c", script)
    strict = run("run", "--guard", "--no-heap", "--all-children", "--", "/bin/sh", "-c", script)

    assert_clean(lenient)
    assert "system programs left 1 descriptor open" in lenient.stderr
    assert [leak["descriptors"][0]["number"] for leak in strict.findings()] == [7]


def test_ordinary_user_gets_the_guard():
    result = play(["--no-heap"], "leak", as_user=True)

    assert (openers(result), result.report["unchecked"]) == ({"leak": 1}, ["the heap"])
    assert result.report["summary"]["allocations"] == 0


def test_guards_wrappers_stay_out_of_heap_stacks():
    program = build_text('#include <stdio.h>\nint main(void) { return !fopen("/dev/null", "r"); }')

    plain, wrapped = (run("run", "--guard", *more, "--", program) for more in ([], ["--fds"]))

    assert wrapped.report["sites"][0]["stack"] == plain.report["sites"][0]["stack"]
    assert wrapped.kinds == ["fd-leak", *plain.kinds]


def test_nothing_is_checked_without_the_option():
    assert_clean(play(["--guard"], "leak", "fail"))


@pytest.mark.ebpf
@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True), (True, True)])
def test_pid_namespaces(outer, inner):
    unshare = [need("unshare"), "--pid", "--fork", "--mount-proc"]
    command = [*unshare * inner, scenes(), "leak", "leak_in_child"]

    result = run("run", "--no-heap", "--", *command, under=unshare * outer)

    assert openers(result) == {"leak": 1, "leak_in_child": 1}


@pytest.mark.parametrize(
    "options",
    [
        ["--fd-kinds", "doors"],
        ["--fd-grace", "nan"],
        ["--fd-min-life", "0"],
        ["--no-heap", "--mmap"],
    ],
)
def test_bad_options(options):
    result = run("run", *options, "--", "true")

    assert (result.status, result.stderr.count("\n")) == (125, 1)
    assert options[0] in result.stderr


@pytest.fixture
def files(folder):
    for name in ("closed", "forgotten"):
        (folder / name).touch()
    return folder / "closed", folder / "forgotten"


def only_leak(result, path):
    assert [leak["path"] for leak in result.findings("fd-leak")] == [str(path)], result.stderr
    return result.findings("fd-leak")[0]["stacks"]["allocated"]


@both_sources
def test_python(mode, files):
    script = "import os, sys; open(sys.argv[1]).close(); os.open(sys.argv[2], os.O_RDONLY)"

    result = run("run", *mode, "--", need("/usr/bin/python3"), "-S", "-c", script, *files)

    assert "_PyEval_EvalFrameDefault" in functions(only_leak(result, files[1]))


@both_sources
def test_jvm(mode, files, folder):
    source = PROGRAMS / "fds/Forgetful.java"
    assert execute(need("javac"), "-J-XX:TieredStopAtLevel=1", "-d", folder, source).status == 0
    jar = folder / "program.jar"
    with zipfile.ZipFile(jar, "w") as archive:
        archive.write(folder / "Forgetful.class", "Forgetful.class")

    result = run("run", *mode, "--no-heap", "--", need("java"), "-cp", jar, "Forgetful", *files)

    stack = only_leak(result, files[1])
    callers = (frame["module"] for frame in stack if "libc.so" not in frame["module"])
    assert next(callers).endswith("libjava.so")
    assert any((frame["module"] or "").endswith("libjvm.so") for frame in stack)


@pytest.mark.ebpf
def test_static_go_has_no_allocator_and_needs_none(files, folder):
    environment = {"CGO_ENABLED": 0, "GOCACHE": folder / "cache", "HOME": folder}
    source = PROGRAMS / "fds/forgetful.go"
    assert execute(need("go"), "build", source, cwd=folder, env=environment).status == 0

    alone = run("run", "--no-heap", "--", folder / "forgetful", *files)
    with_heap = run("run", "--fds", "--", folder / "forgetful", *files)

    assert "main.openAndForget" in functions(only_leak(alone, files[1]))
    assert alone.report["complete"]
    assert only_leak(with_heap, files[1])
    assert "allocator" in with_heap.report["gaps"][0]
