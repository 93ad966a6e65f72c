"""Input, compared files and processes, across the runs."""

import os
import pty
import signal
from pathlib import Path

import pytest
from harness import USER, build, run, spawn, wait_until
from hypothesis import given
from hypothesis import strategies as st

from memtrace.tracer.uninit.recordings import Comparison, Recording

SOURCE = "uninit/unset.c"


def shell(script, *options, **more):
    return run("uninit", *options, "--", "sh", "-c", script, **more)


def test_piped_input_reaches_every_run():
    text = "a line\n" * 100_000
    result = run("uninit", "--", "cat", input=text)
    assert (result.status, result.stdout == text) == (0, True)


def test_a_pipe_that_stays_open_holds_nothing_up():
    memtrace = spawn("uninit", "--", build(SOURCE), "first_line", "nonzero")
    memtrace.send("hello")
    result = memtrace.wait()
    assert (result.status, result.stdout) == (23, "hello\nno\n")


def test_endless_input():
    result = run("uninit", "--", "head", "-n", 2, under=["sh", "-c", 'yes | "$@"', "-"])
    assert (result.status, result.stdout) == (0, "y\ny\n")


def test_a_file_is_rewound_and_left_as_one_run_leaves_it(folder):
    (folder / "in").write_text("one\ntwo\nthree\n")
    around = ["sh", "-c", '{ read skipped; "$@"; echo $?; cat; } <in', "-"]
    assert shell("read line; echo $line", under=around, cwd=folder).stdout == "two\n0\nthree\n"


def test_closed_input_stays_closed():
    result = shell("test -e /proc/$$/fd/0 || echo closed", under=["sh", "-c", '"$@" <&-', "-"])
    assert (result.status, result.stdout) == (0, "closed\n")


def test_what_was_typed_is_replayed():
    keyboard, terminal = pty.openpty()
    memtrace = spawn("uninit", "--", "cat", stdin=terminal)
    os.write(keyboard, b"typed\n\x04")
    result = memtrace.wait()
    os.close(keyboard), os.close(terminal)
    assert (result.status, result.stdout) == (0, "typed\n")


def test_large_output_takes_little_memory_and_a_reader_may_leave():
    around = ["sh", "-c", 'ulimit -d 150000; { "$@"; echo status $? >&2; } | head -c 1', "-"]
    result = run("uninit", "--", "head", "-c", "160M", "/dev/zero", under=around)
    assert "status 0" in result.stderr


@given(st.binary(max_size=300), st.binary(max_size=9), st.binary(max_size=9), st.integers(1, 99))
def test_a_comparison_finds_the_first_difference(tmp_path_factory, same, one, other, piece):
    recording = Recording("stdout", tmp_path_factory.getbasetemp())
    recording.add(same + one)
    comparison = Comparison(recording)
    for start in range(0, len(same + other), piece):
        comparison.add((same + other)[start : start + piece])
    divergence = comparison.divergence()
    assert bool(divergence) == (one != other)
    if divergence:
        at = len(same) + next(n for n in range(10) if one[n : n + 1] != other[n : n + 1])
        line = 1 + (same + one).count(b"\n", 0, at)
        assert divergence.place == f"line {line} (offset {at})"
        assert divergence.first != divergence.second


@pytest.mark.parametrize("before", [None, "kept\n"])
def test_a_compared_file_ends_as_after_one_run(folder, before):
    out = folder / "out"
    if before:
        out.write_text(before)
        out.chmod(0o640)
        os.link(out, folder / "link")
    result = run("uninit", "--compare", "out", "--", build(SOURCE), "report", cwd=folder)
    (found,) = result.findings()
    assert (found["difference"]["channel"], found["difference"]["first"]) == ("out", "count 0")
    assert out.read_text() == (before or "") + "count 0\n"
    if before:
        assert out.samefile(folder / "link") and out.stat().st_mode & 0o777 == 0o640


def test_a_file_that_is_edited_in_place_or_moved_loses_nothing(folder):
    (folder / "data").write_text("a\n")
    assert shell("sed -i s/a/aa/ data", "--compare", "data", cwd=folder).status == 0
    assert (folder / "data").read_text() == "aa\n"
    assert shell("mv data moved", "--compare", "moved", cwd=folder).status == 125
    assert (folder / "moved").read_text() == "aa\n"


def test_a_link_that_a_run_puts_in_place_is_not_written_through(folder):
    (folder / "precious").write_text("precious\n")
    script = "if [ -e ran ]; then ln -s precious out; else touch ran; echo first >out; fi"
    result = shell(script, "--compare", "out", cwd=folder, env={"TMPDIR": folder})
    assert result.status == 125
    assert (folder / "precious").read_text() == "precious\n"
    (copy,) = Path(result.stderr.split()[-1]).glob("out.after.*")
    assert copy.read_text() == "first\n"


def test_what_cannot_be_compared(folder):
    assert shell("true", "--compare", "typo").status == 24
    for options in (["--compare", "."], ["--compare", "x", "--html", "x"]):
        result = shell("echo ran", *options, cwd=folder)
        assert (result.status, result.stdout) == (125, "")


@pytest.mark.root
def test_under_sudo_the_program_and_its_files_are_the_callers(folder):
    script = "id -u >out; cat /dev/stdin >/dev/stdout"
    result = shell(
        script, "--compare", "out", cwd=folder, env={"SUDO_UID": USER.pw_uid}, input="in"
    )
    assert (result.status, result.stdout) == (0, "in")
    assert (folder / "out").stat().st_uid == USER.pw_uid == int((folder / "out").read_text())


def is_gone(pid):
    return not Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_running_when_memtrace_is_stopped(folder, number):
    out, temporary = folder / "out", folder / "tmp"
    temporary.mkdir()
    out.write_text("mine")
    command = ["uninit", "--compare", "out", "--timeout", 60, "--", build(SOURCE), "linger"]
    memtrace = spawn(*command, cwd=folder, env={"TMPDIR": temporary})
    pids = wait_until(lambda: (words := out.read_text().split())[1:] and words)
    (os.killpg if number == signal.SIGKILL else os.kill)(memtrace.pid, number)
    result = memtrace.wait()
    wait_until(lambda: all(map(is_gone, pids)))
    if number == signal.SIGKILL:
        assert [copy.read_text() for copy in temporary.glob("*/out.*")] == ["mine"] * 2
    else:
        assert (result.status, result.report["complete"]) == (128 + number, False)
        assert (out.read_text(), list(temporary.iterdir())) == ("mine", [])


def test_a_child_that_outlives_the_program_is_waited_for():
    result = shell("(while kill -0 $$ 2>&-; do :; done; echo late) & echo early")
    assert (result.status, result.stdout) == (0, "early\nlate\n")
