"""Programs in other languages. Their compilers are large, so each test runs where one is there."""

import shutil
from pathlib import Path

import pytest
from harness import PROGRAMS, build, execute, functions, line_of, run, start, trace

pytestmark = pytest.mark.ebpf


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def test_jit_frames_are_named_from_the_perf_map():
    result = run("run", "--no-guard", "--", build("binary/jit.c"))
    Path(result.stdout.strip()).unlink()
    (leak,) = result.findings()
    assert functions(leak["stacks"]["allocated"])[:2] == ["JS:*grow app.js:3", "main"]


@pytest.mark.parametrize("flags", [[], ["-Csymbol-mangling-version=v0"]], ids=["default", "v0"])
def test_rust(flags, folder):
    source = "binary/forgets.rs"
    built = execute(tool("rustc"), "-O", "-g", *flags, PROGRAMS / source, cwd=folder)
    assert built.status == 0, built.stderr
    result = run("run", "--no-guard", "--", folder / "forgets")
    (leak,) = result.findings("leak")
    frame = next(f for f in leak["stacks"]["allocated"] if f["file"] == str(PROGRAMS / source))
    assert frame["line"] == line_of(source, "// lost")
    assert frame["function"] in (
        "forgets::cache::Shelf<T>::lose",
        "<forgets::cache::Shelf<u8>>::lose",
    )


def test_go_with_cgo(folder):
    source = "binary/calls_c.go"
    environment = {"GOCACHE": folder / "cache", "CGO_ENABLED": 1}
    built = execute(tool("go"), "build", PROGRAMS / source, cwd=folder, env=environment)
    assert built.status == 0, built.stderr
    results = [run("run", "--no-guard", "--", folder / "calls_c")]
    for mode in [], ["--inject"]:
        target = start(folder / "calls_c")
        tracer = trace("attach", *mode, target.pid)
        target.ask("", "done")
        results.append(tracer.stop())
        assert target.finish().status == 0
    for result in results:
        found = {each["stacks"]["allocated"][0]["line"] for each in result.findings()}
        assert found == {line_of(source, "// lost")}, result.stderr
