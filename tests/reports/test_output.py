"""Saving reports, and the source lines in them."""

import json
import os
import stat
import sys

import pytest
from harness import USER, execute, start
from reports.samples import finding, report, stack

from memtrace.errors import MemtraceError
from memtrace.process.user import chosen_user, current_user
from memtrace.report.model import Frame, Report
from memtrace.tracer.output import Output

LEAK = finding("leak", stack())


@pytest.mark.parametrize(
    ("saved", "options", "program_status", "status"),
    [
        (report(), {}, 0, 0),
        (report(LEAK), {}, 0, 23),
        (report(LEAK), {}, 134, 134),
        (report(LEAK, mode="attach"), {"error_exitcode": 9}, None, 9),
        (report(LEAK), {"fail_on": ["overflow"]}, 0, 0),
        (report(LEAK, complete=False), {"fail_on": ["overflow"]}, 0, 24),
        (report(finding("leak", probable=True)), {}, 0, 0),
        (report(complete=False), {}, 0, 24),
        (report(complete=False, mode="attach"), {}, None, 0),
        (report(), {"paths": {"json": "/dev/full"}}, 0, 125),
    ],
    ids=range(10),
)
def test_exit_status(saved, options, program_status, status):
    assert Output(**options).finish(saved, program_status) == status


def test_the_options_and_a_clean_report_import_nothing_heavy():
    script = """
import sys, memtrace.cli.output as cli
output = cli.Output({"json": "run.json"})
output.prepare()
heavy = {"numpy", "rich", "jinja2", "google", "tabulate", "msgspec"}
print(heavy & sys.modules.keys())
from memtrace.report.model import Report
output.finish(Report(source="guard", complete=True), 0)
print(heavy & sys.modules.keys())
"""
    assert execute(sys.executable, "-c", script).stdout == "set()\n{'msgspec'}\n"


def test_saving_keeps_a_link_and_a_private_mode(folder):
    real, link = folder / "real.json", folder / "link.json"
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    output = Output({"json": str(link)})
    output.prepare()
    assert real.read_text() == "old"
    assert output.save(report())
    assert json.loads(real.read_text())["complete"]
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
    assert sorted(folder.iterdir()) == [link, real]


def test_a_failed_write_leaves_the_old_report(folder):
    (folder / "run.json").write_text("old")
    script = """
import resource, memtrace.tracer.output as o, memtrace.report.model as m
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
print(o.Output({"json": "run.json"}).save(m.Report(source="guard", complete=True)))
"""
    done = execute(sys.executable, "-B", "-c", script, cwd=folder)
    assert done.stdout == "False\n"
    assert done.stderr.startswith("memtrace: cannot write run.json: File too large")
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["missing/run.json", "", "new/"])
def test_an_unwritable_path_fails_before_the_run(name, folder):
    with pytest.raises(MemtraceError, match="cannot write"):
        Output({"html": f"{folder}/{name}"}).prepare()


def test_no_file_is_overwritten_by_being_named_twice(folder):
    (known := folder / "known.supp").write_text("leak:a")
    with pytest.raises(MemtraceError, match="named twice"):
        Output(suppression_files=(str(known),), gen_suppressions=str(known)).prepare()


@pytest.mark.root
def test_files_are_written_with_the_users_rights(folder):
    user = chosen_user(USER.pw_name)
    output = Output({"json": f"{folder}/run.json"}, log=f"{folder}/log")
    output.prepare(user)
    output.save(report())
    assert [path.stat().st_uid for path in folder.iterdir()] == [user.uid] * 2
    (folder / "roots").write_text("precious")
    (folder / "trap").symlink_to(folder / "roots")
    with pytest.raises(MemtraceError, match="Permission denied"):
        Output({"json": f"{folder}/trap"}).prepare(user)


def excerpts(output, *paths):
    leaks = [finding("leak", (Frame("f", str(path), 1, "/app", 1),)) for path in paths]
    published = output.publish(Report(source="guard", complete=True, findings=leaks))
    return {os.path.basename(file): lines for file, lines in published.excerpts.items()}  # noqa: PTH119


def test_source_reads_the_same_from_windows_and_only_from_plain_files(folder):
    (folder / "a.c").write_bytes(b"\xef\xbb\xbfone\r\n\x0c\r\nthr\xe9e\r\nfour\r\n")
    os.mkfifo(folder / "pipe.c")
    others = [folder / "pipe.c", folder / "gone.c", "/dev/zero", "/proc/self/environ", "nul\0.c"]
    assert excerpts(Output(), folder / "a.c", *others) == {"a.c": {1: "one", 2: "", 3: "thr\\xe9e"}}


@pytest.mark.root
@pytest.mark.parametrize("attached", [False, True])
def test_source_is_only_what_the_programs_user_can_read(attached, folder):
    (folder / "closed").mkdir(0o700)
    for name, mode in (("open.c", 0o644), ("secret.c", 0o640), ("closed/inner.c", 0o644)):
        (folder / name).write_text("text")
        (folder / name).chmod(mode)
    (folder / "link.c").symlink_to(folder / "open.c")
    output, user = Output(), chosen_user(USER.pw_name)
    output.prepare(current_user() if attached else user)
    if attached:
        output.attached_to(start("sh", "-c", "echo ready; read _", as_user=True).pid, user)
    assert list(excerpts(output, *folder.rglob("*.c"))) == ["open.c"]


@pytest.mark.root
def test_source_is_only_from_the_targets_own_root(folder):
    (folder / "jail").mkdir()
    for name in ("jail/inside.c", "outside.c"):
        (folder / name).write_text("text")
    script = "import os; os.chroot('jail'); print('ready', flush=True); input()"
    output = Output()
    output.attached_to(start(sys.executable, "-c", script, cwd=folder).pid, current_user())
    paths = ["/inside.c", "/../outside.c", folder / "outside.c"]
    assert list(excerpts(output, *paths)) == ["inside.c"]


def test_a_system_library_without_lines_names_its_debug_package(capfd):
    in_libc = finding("leak", (Frame(None, None, None, "/usr/lib/x86_64-linux-gnu/libc.so.6", 1),))
    Output().finish(report(in_libc), 0)
    assert "install the debug package libc6-dbg" in capfd.readouterr().err
