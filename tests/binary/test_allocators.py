"""Real allocators under the probes."""

import signal
import socket

import pytest
from harness import (
    Child,
    build,
    build_text,
    execute,
    line_of,
    need,
    run,
    start,
    trace,
)

pytestmark = pytest.mark.ebpf

EXERCISE, POOL = "binary/exercise.cpp", "binary/pool.c"
BUILDS = {
    "glibc static": ["-static"],
    "jemalloc shared": ["-DJEMALLOC", "-ljemalloc"],
    "jemalloc linked in": ["-DJEMALLOC", "-l:libjemalloc_pic.a"],
    "tcmalloc shared": ["-DTCMALLOC", "-l:libtcmalloc_minimal.so.4"],
    "tcmalloc linked in": ["-DTCMALLOC", "-l:libtcmalloc_minimal.a"],
    "mimalloc shared": ["-DMIMALLOC", "-lmimalloc"],
}


def lines(result):
    """Each finding's kind, and the first line of its last stack that is in a test program."""
    return sorted(
        (found["kind"], next((f["line"] for f in stack if "programs/" in (f["file"] or "")), 0))
        for found in result.findings()
        for stack in [found["stacks"]["detected"] or found["stacks"]["allocated"]]
    )


def allocators(result):
    return result.report["processes"][-1]["allocators"]


def assert_only_the_planted_leak(result, allocator):
    assert set(lines(result)) == {("leak", line_of(EXERCISE, "// lost"))}, result.stderr
    # The allocator's own records point at a few blocks.
    assert 700 < sum(found["count"] for found in result.findings()) <= 1000
    assert allocator in allocators(result)
    assert result.report["complete"], result.stderr


@pytest.mark.parametrize("name", BUILDS)
def test_run(name):
    result = run("run", "--no-guard", "--", build(EXERCISE, *BUILDS[name]))
    assert_only_the_planted_leak(result, name.split()[0])


@pytest.mark.parametrize("mode", [[], ["--inject"]], ids=["probes", "inject"])
@pytest.mark.parametrize("name", BUILDS)
def test_attach(name, mode):
    target = start(build(EXERCISE, *BUILDS[name]), "wait")
    tracer = trace("attach", *mode, target.pid)
    target.ask("", "done")
    assert_only_the_planted_leak(tracer.stop(), name.split()[0])
    assert target.finish().status == 0


@pytest.mark.parametrize("name", ["jemalloc shared", "tcmalloc linked in", "mimalloc shared"])
def test_sample(name):
    target = start(build(EXERCISE, *BUILDS[name]), "wait")
    tracer = trace("sample", "--sample-bytes", "1024", target.pid)
    target.ask("", "done")
    largest = max(tracer.stop().report["sites"], key=lambda site: site["live_bytes"])
    assert largest["stack"][0]["line"] == line_of(EXERCISE, "// lost")
    assert 15_000 < largest["live_bytes"] < 100_000
    assert target.finish().status == 0


def test_preloaded():
    result = run("run", "--no-guard", "--", "env", "LD_PRELOAD=libjemalloc.so.2", build(EXERCISE))
    assert_only_the_planted_leak(result, "jemalloc")


@pytest.mark.parametrize("flags", [[], ["-static"]])
def test_musl(flags):
    program = build("binary/mover.c", *flags, compiler="musl-gcc")
    result = run("run", "--no-guard", "--", program, input="leak\n" * 50)
    assert lines(result) == [("leak", line_of("binary/mover.c", "// lost"))], result.stderr
    assert allocators(result) == ["musl"]


def test_a_plugin_with_its_own_allocator():
    source = """
        #include <mimalloc.h>
        #include <stdlib.h>
        __attribute__((constructor)) static void lose(void) {
            for (int i = 0; i < 100; i++) { mi_free(mi_malloc(10)); mi_zalloc(72); }
            for (int i = 0; i < 100; i++) { free(malloc(10)); calloc(1, 72); }
        }"""
    plugin = build_text(source, "-shared", "-fPIC", "-w", "-O0", "-fno-builtin", "-lmimalloc")
    result = run("run", "--no-guard", "--", build("binary/plugins.c"), input=f"{plugin}\n")
    assert {(f["kind"], f["allocated_by"]) for f in result.findings()} == {
        ("leak", "mi_zalloc"),
        ("leak", "calloc"),
    }


def test_a_stripped_allocator_is_a_gap_until_its_debug_file_is_there(folder):
    whole = build(EXERCISE, "-DJEMALLOC", "-l:libjemalloc_pic.a")
    debug, program = folder / "exercise.debug", folder / "exercise"
    execute("objcopy", "--only-keep-debug", whole, debug)
    execute("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", whole, program)
    assert_only_the_planted_leak(run("run", "--no-guard", "--", program), "jemalloc")
    debug.unlink()
    result = run("run", "--no-guard", "--", program)
    assert result.status == 24, result.stderr
    assert all(found["probable"] for found in result.findings())
    assert "jemalloc" in result.report["gaps"][0]


def test_a_stripped_static_program_is_never_clean():
    result = run("run", "--no-guard", "--", build(POOL, "-static", "-s"))
    assert result.status in (24, 125)
    assert "no allocator" in result.stderr


def test_a_pool():
    result = run("run", "--allocator", "pool_get:_,size pool_put:_,ptr", "--", build(POOL))
    assert lines(result) == [
        ("double-free", line_of(POOL, "// second put")),
        ("leak", line_of(POOL, "// lost block")),
    ], result.stderr


def test_a_misspelt_pool_is_never_clean():
    result = run("run", "--allocator", "pool_get:_,size pool_putt:_,ptr", "--", build(POOL))
    assert result.status in (24, 125)
    assert "pool_putt" in result.stderr


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
def test_mapped_regions(compiler):
    result = run("run", "--mmap", "--", build(POOL, compiler=compiler))
    assert [(found["kind"], found["bytes"]) for found in result.findings()] == [
        ("leak", 3 * 4096)
    ], result.stderr


def test_redis(folder):
    path = str(folder / "socket")
    server = Child(need("redis-server"), "--port", 0, "--unixsocket", path, "--save", "")
    server.expect("accept connections")
    tracer = trace("attach", server.pid)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)
        with client.makefile("rb") as replies:
            for number in range(500):
                client.sendall(b"HSET key%d field %s\r\n" % (number, b"v" * number or b"v"))
                assert replies.readline() == b":1\r\n"
    result = tracer.stop()
    assert (result.kinds, result.status) == ([], 0), result.stderr
    assert "jemalloc" in allocators(result)
    assert result.report["summary"]["live_bytes"] > 500 * 250
    assert server.stop(signal.SIGTERM).status == 0


@pytest.mark.parametrize(
    "flags", [[], ["-ljemalloc"], ["-lmimalloc"], ["-l:libtcmalloc_minimal.so.4"]]
)
def test_pointers_beyond_the_requested_size_count(flags):
    source = """
        #include <malloc.h>
        void **volatile kept[600];
        int main(void) {
            for (int i = 0; i < 600; i++) kept[i] = malloc(160);
            for (int i = 0; i < 600; i++) free(kept[i]);
            for (int i = 0; i < 600; i++) {
                kept[i] = calloc(1, 130 + i % 24);
                kept[i][malloc_usable_size(kept[i]) / 8 - 1] = calloc(1, 700);
            }
        }"""
    result = run("run", "--no-guard", "--", build_text(source, *flags))
    assert (result.kinds, result.status) == ([], 0), result.stderr
