"""Reports of real runs, as a student and a CI job get them."""

import json
import os
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from harness import PROGRAMS, ROOT, build, execute, line_of, need, run

from memtrace.report.formats import FORMATS

SOURCE = PROGRAMS / "reports/roster.c"
FORMAT_1 = Path(__file__).with_name("format-1.json")  # never regenerate it


def roster(*flags):
    return build(SOURCE, "-O0", "-w", *flags)


def guarded(*arguments, **options):
    return run("run", "--guard", *arguments, **options)


def script(name, *arguments, cwd):
    path = f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"
    return execute(ROOT / "examples/ci" / name, *arguments, cwd=cwd, env={"PATH": path})


def test_a_leaked_list_is_one_finding_with_what_hangs_from_it():
    done = guarded("--", roster(), "lose", cwd=SOURCE.parent)
    assert (done.status, done.stdout) == (23, "done\n")
    assert f"\nroster.c:{line_of(SOURCE, '/* node')}: leak in enrol\n" in done.stderr
    assert "| struct student *added = malloc(sizeof *added);" in done.stderr
    assert f"24 bytes in 3 blocks from roster.c:{line_of(SOURCE, '/* name')}" in done.stderr
    assert done.stderr.count("Fix:") == 1
    assert run("report", done.report_path).stdout in done.stderr


def test_a_double_free_shows_three_lines_of_source():
    done = guarded("--", roster(), "twice")
    assert re.search(r"(?s)freed again.*second free.*first freed.*first free.*note", done.stderr)


def test_a_hostile_file_name_stays_text_and_keeps_its_source(folder):
    source = folder / os.fsdecode(b'<b>"\x1b[2J\n\xff.c')
    shutil.copy(SOURCE, source)
    options = [word for name in FORMATS for word in (f"--{name}", name)]
    program = build(source, "-O0", "-w", output="program")
    done = guarded(*options, "--", program, "lose", cwd=folder)
    assert '\n<b>"\\x1b[2J\\n\\xff.c:14: leak in enrol' in done.stderr
    assert "| struct student *added = malloc(" in done.stderr
    assert '<b>"' not in (folder / "html").read_text()


def test_a_program_without_debug_information_is_told_to_use_g():
    assert "build it with -g" in guarded("--", roster("-g0"), "lose").stderr


def test_contents_appear_only_on_request():
    secret = b"hunter2".hex()
    assert secret not in guarded("--", roster(), "lose").report_path.read_text()
    assert "|hunter2.|" in guarded("--contents", "--verbose", "--", roster(), "lose").stderr


@pytest.mark.parametrize(
    ("kinds", "mistake", "status"),
    [
        ("leak", "keep", 0),
        ("still-reachable", "keep", 23),
        ("still-reachable", "lose", 23),
        ("all", "none", 0),
        ("double-free,overflow", "lose", 0),
        ("leek", "none", 125),
    ],
)
def test_fail_on(kinds, mistake, status):
    assert guarded("--fail-on", kinds, "--", roster(), mistake).status == status


def test_formats_written_directly_equal_those_made_from_the_saved_report(folder):
    options = [word for name in FORMATS for word in (f"--{name}", name)]
    done = guarded(*options, "--log", "log", "--", roster(), "lose", cwd=folder)
    assert done.stderr == ""
    assert (folder / "text").read_text() in (folder / "log").read_text()
    for name in FORMATS:
        assert run("report", "json", "--format", name, "-o", "again", cwd=folder).status == 0
        assert (folder / "again").read_bytes() == (folder / name).read_bytes(), name


def test_a_report_on_stdout_follows_the_programs_output():
    done = guarded("--sarif", "/dev/stdout", "--", roster(), "lose")
    assert json.loads(done.stdout.removeprefix("done\n"))["version"] == "2.1.0"


def test_a_closed_stderr_changes_nothing_else():
    done = guarded("--", roster(), "twice", under=["sh", "-c", '"$@" 2>&-', "-"])
    assert (done.status, done.kinds) == (23, ["double-free"])


@pytest.mark.parametrize("mode", [pytest.param("--no-guard", marks=pytest.mark.ebpf), "--guard"])
def test_suppressions_pass_between_memtrace_and_valgrind(mode, folder):
    program = build("reports/every_allocator.cpp", "-w")
    valgrind = [need("valgrind"), "--leak-check=full", "--error-exitcode=9"]
    found = run("run", mode, "--gen-suppressions", folder / "ours", "--", program).kinds
    assert found.count("leak") == 9
    assert execute(*valgrind, f"--suppressions={folder}/ours", program).status == 0
    theirs = execute(*valgrind, "--gen-suppressions=all", program).stderr
    (folder / "theirs").write_text(re.sub(r"(?m)^(==|--)\d+.*", "", theirs))
    for name in ("ours", "theirs"):
        done = run("run", mode, "--suppressions", folder / name, "--", program)
        assert (done.status, done.kinds) == (0, [])
        assert f"({len(found)} suppressed)" in done.stderr


def test_diff_and_fingerprints_survive_a_rebuild(folder):
    def saved(name, text, *flags):
        (folder / name).mkdir()
        source = folder / name / "roster.c"
        source.write_text(text)
        program = build(source, "-O0", "-w", *flags)
        done = guarded("--sarif", "out", "--", program, "lose", cwd=source.parent)
        results = json.loads((source.parent / "out").read_text())["runs"][0]["results"]
        return done.report_path, sorted(str(each["partialFingerprints"]) for each in results)

    text = SOURCE.read_text()
    old, old_prints = saved("old", text)
    moved, moved_prints = saved("moved", "int unused(void) { return 1; }\n\n" + text, "-no-pie")
    worse, _ = saved("worse", text.replace("i < 3", "i < 5").replace('puts("done")', "malloc(7)"))
    assert moved_prints == old_prints
    assert run("diff", old, moved).status == 0
    grown = run("diff", old, worse)
    assert (grown.status, "1 new, 2 grown, 0 fixed" in grown.stdout) == (23, True)
    fixed = run("diff", worse, old)
    assert (fixed.status, "0 new, 0 grown, 1 fixed" in fixed.stdout) == (0, True)


def test_a_report_of_format_1_opens_for_an_ordinary_user(folder):
    saved = shutil.copy(FORMAT_1, folder)
    assert "roster.c:14: leak in enrol" in run("report", saved, as_user=True).stdout
    assert run("diff", saved, saved, as_user=True).status == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data.replace(b'"format":1', b'"format":2,"sites":0'), "upgrade memtrace"),
        (lambda data: data.replace(b'"count":1', b'"count":"one"'), "damaged"),
        (lambda data: data.replace(b"enrol", b"\xff"), "damaged"),
        (lambda data: data.replace(b'"bytes":', b'"bytes":' + b"9" * 400), "damaged"),
        (lambda data: b"", "is empty"),
        (lambda data: b"\x7fELF", "is not JSON"),
    ],
    ids=range(7),
)
def test_a_bad_report_gets_one_line(damage, message, folder):
    (folder / "bad.json").write_bytes(damage(FORMAT_1.read_bytes()))
    done = run("report", folder / "bad.json")
    assert (done.status, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert message in done.stderr


def test_the_autograder(folder):
    for mistake in ("none", "keep", "lose", "twice"):
        (folder / mistake).write_text(mistake)
    assert script("autograde", SOURCE, "none", cwd=folder).status == 0
    done = script("autograde", SOURCE, "keep", "none", "lose", "twice", cwd=folder)
    assert done.status == 1
    assert re.findall(r"(?m)^(?:PASS|FAIL).*", done.stdout) == [
        "FAIL keep: memory errors",
        "PASS none",
        "FAIL lose: memory errors",
        "FAIL twice: memory errors",
    ]
    assert "held by the global everyone" in done.stdout


def test_the_ci_job_names_each_process_and_gates_on_new_findings(folder):
    for name in ("first", "second"):
        shutil.copy(roster(), folder / name)
    (folder / "Makefile").write_text("test:\n\t./first lose\n\t./second $(MISTAKE)\n")
    job = ["check-memory", need("make"), "test"]
    done = script(*job, "MISTAKE=none", cwd=folder)
    assert done.status == 23
    assert "leak in enrol (first pid " in done.stderr
    shutil.copy(folder / "memtrace-reports/run.json", folder / "memtrace-baseline.json")
    assert script(*job, "MISTAKE=none", cwd=folder).status == 0
    done = script(*job, "MISTAKE=twice", cwd=folder)
    assert done.status == 23
    assert re.search(r"new: \S+ double free in free_twice \(second pid", done.stdout)
