"""Targets in namespaces and roots of their own, with files and identities that change."""

import re
import shutil
from pathlib import Path

import pytest
from harness import build, execute, line_of, need, run, start, trace

from memtrace.binary.elf import ElfFile

pytestmark = pytest.mark.ebpf

MOVER = "binary/mover.c"
LIBC = "lib/x86_64-linux-gnu/libc.so.6"
MODES = pytest.mark.parametrize("mode", [[], ["--inject"]], ids=["probes", "inject"])


@pytest.fixture
def root(folder):
    """A root folder with its own C library, and a stripped /app whose debug file is only there."""
    for path in (LIBC, "lib64/ld-linux-x86-64.so.2"):
        (folder / path).parent.mkdir(parents=True)
        shutil.copy(f"/{path}", folder / path)
    build_id = ElfFile.open(build(MOVER)).build_id
    debug = folder / f"usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
    debug.parent.mkdir(parents=True)
    execute("objcopy", "--only-keep-debug", build(MOVER), debug)
    execute("objcopy", "--strip-all", build(MOVER), folder / "app")
    return folder


def contained(root):
    namespaces = ["--user", "--map-root-user", "--mount", "--pid", "--fork"]
    return [need("unshare"), *namespaces, f"--root={root}", "/app"]


def only_child(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def assert_the_leak_is_named(result):
    assert result.kinds == ["leak"], result.stderr
    stack = result.findings()[0]["stacks"]["allocated"]
    assert [(frame["function"], frame["line"]) for frame in stack][1] == (
        "lose",
        line_of(MOVER, "// lost"),
    )
    assert stack[0]["function"] == "strdup"


@MODES
def test_attach_to_a_container(root, mode):
    target = start(*contained(root))
    tracer = trace("attach", *mode, only_child(target.pid))
    target.ask("leak", "done")
    assert target.finish().status == 0
    assert_the_leak_is_named(tracer.wait())


def test_run_a_container(root):
    result = run("run", "--no-guard", "--", *contained(root), input="leak\n")
    assert_the_leak_is_named(result)


def test_memtrace_in_a_pid_namespace():
    under = [need("unshare"), "--pid", "--fork", "--mount-proc"]
    result = run("run", "--no-guard", "--", build(MOVER), input="leak\n", under=under)
    assert_the_leak_is_named(result)


def test_memtrace_with_the_proc_of_another_pid_namespace():
    under = [need("unshare"), "--pid", "--fork"]
    result = run("run", "--no-guard", "--", build(MOVER), input="leak\n", under=under)
    assert result.status == 125
    assert re.fullmatch(r"memtrace: .*/proc.*\n", result.stderr)


@MODES
def test_files_replaced_since_the_start(root, mode):
    program = Path(shutil.copy(build(MOVER), root))
    target = start(program, env={"LD_LIBRARY_PATH": (root / LIBC).parent})
    for path in (program, root / LIBC):
        path.unlink()
        shutil.copy("/bin/true", path)
    tracer = trace("attach", *mode, target.pid)
    target.ask("leak", "done")
    assert_the_leak_is_named(tracer.stop())
    assert target.finish().status == 0


@pytest.mark.parametrize("steps", ["drop", "{empty}", "daemon", "daemon\n{empty}\ndrop"])
def test_run_a_program_that_moves(steps, folder):
    lines = steps.format(empty=folder) + "\nleak\n"
    assert_the_leak_is_named(run("run", "--no-guard", "--", build(MOVER), input=lines))


@MODES
@pytest.mark.parametrize("when", ["before", "after"])
def test_attach_to_a_program_that_moves(folder, when, mode):
    target = start(build(MOVER))
    tracer = trace("attach", *mode, target.pid) if when == "after" else None
    target.ask(folder, "done")
    target.ask("drop", "done")
    tracer = tracer or trace("attach", *mode, target.pid)
    target.ask("leak", "done")
    assert_the_leak_is_named(tracer.stop())
    assert target.finish().status == 0
