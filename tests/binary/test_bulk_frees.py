"""Blocks that go with their whole heap or arena are no leaks, and other blocks stay checked."""

import pytest
from harness import build_text, run, start, trace

pytestmark = pytest.mark.ebpf

PROGRAM = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <unistd.h>
    %s
    int main(int count, char **arguments) {
        if (count > 1) { puts("ready"); fflush(stdout); getchar(); }
        %s;
        for (int i = 0; i < 1000; i++) %s;
        %s;
        if (count > 1) { puts("done"); fflush(stdout); getchar(); }
    }"""
MIMALLOC, JEMALLOC = "#include <mimalloc.h>", "#include <jemalloc/jemalloc.h>"
NEW_HEAP, DESTROY_HEAP = "mi_heap_t *heap = mi_heap_new()", "mi_heap_destroy(heap)"
DEFAULT_HEAP = NEW_HEAP + ", *before = mi_heap_set_default(heap)"
NEW_ARENA = """unsigned arena, before; size_t size = sizeof arena; char name[40];
    mallctl("arenas.create", &arena, &size, 0, 0)"""
DEFAULT_ARENA = NEW_ARENA + '; mallctl("thread.arena", &before, &size, &arena, size)'
IN_ARENA = "mallocx(72, MALLOCX_ARENA(arena) | MALLOCX_TCACHE_NONE)"
END_ARENA = """mallctl("thread.tcache.flush", 0, 0, 0, 0);
    sprintf(name, "arena.%%u.%s", arena); if (mallctl(name, 0, 0, 0, 0)) abort()"""
RESET = END_ARENA % "reset"
LINKED_IN = "-l:libjemalloc_pic.a -lm"

SWEPT = {
    "heap": ("-lmimalloc", NEW_HEAP, "mi_heap_malloc(heap, 72)", DESTROY_HEAP),
    "heap, resized": (
        "-lmimalloc",
        NEW_HEAP,
        "mi_realloc(mi_heap_malloc(heap, 72), 70)",
        DESTROY_HEAP,
    ),
    "default heap": (
        "-lmimalloc",
        DEFAULT_HEAP,
        "mi_malloc(72), malloc(72)",
        "mi_heap_set_default(before); " + DESTROY_HEAP,
    ),
    "arena": ("-ljemalloc", NEW_ARENA, IN_ARENA, RESET),
    "arena, destroyed": ("-ljemalloc", NEW_ARENA, IN_ARENA, END_ARENA % "destroy"),
    "arena, linked in": (LINKED_IN, NEW_ARENA, IN_ARENA, RESET),
    "arena, resized": ("-ljemalloc", NEW_ARENA, f"realloc({IN_ARENA}, 70)", RESET),
    "default arena": (
        "-ljemalloc",
        DEFAULT_ARENA,
        "malloc(7200)",
        'mallctl("thread.arena", 0, 0, &before, size); ' + RESET,
    ),
}
LEAKED = {
    "beside a heap": ("-lmimalloc", NEW_HEAP, "mi_malloc(72)", DESTROY_HEAP),
    "in a heap that stays": ("-lmimalloc", DEFAULT_HEAP, "mi_malloc(72)", ""),
    "beside an arena": (LINKED_IN, NEW_ARENA, "realloc(malloc(8), 72)", RESET),
    "in an arena that stays": (
        LINKED_IN,
        NEW_ARENA,
        IN_ARENA,
        'mallctl("tcache.destroy", 0, 0, 0, 0); mallctl("prof.reset", 0, 0, 0, 0)',
    ),
}


def program(libraries, *parts):
    header = MIMALLOC if "mimalloc" in libraries else JEMALLOC
    return build_text(PROGRAM % (header, *parts), "-w", "-O0", "-fno-builtin", *libraries.split())


@pytest.mark.parametrize("name", SWEPT)
def test_swept_blocks_are_a_gap(name):
    result = run("run", "--no-guard", "--", program(*SWEPT[name]))
    assert (result.kinds, result.status) == ([], 24), result.stderr
    assert "frees blocks unseen" in result.report["gaps"][0]


@pytest.mark.parametrize("mode", [[], ["--inject"]], ids=["probes", "inject"])
@pytest.mark.parametrize("name", ["default heap", "arena"])
def test_swept_blocks_are_a_gap_when_attached(name, mode):
    target = start(program(*SWEPT[name]), "wait")
    tracer = trace("attach", *mode, target.pid)
    target.ask("", "done")
    result = tracer.stop()
    assert (result.kinds, result.report["complete"]) == ([], False), result.stderr


@pytest.mark.parametrize("name", LEAKED)
def test_other_blocks_are_checked(name):
    result = run("run", "--no-guard", "--", program(*LEAKED[name]))
    assert set(result.kinds) == {"leak"}, result.stderr
    assert result.report["complete"]


@pytest.mark.parametrize(
    ("call", "kinds", "status"), [("", ["leak"], 23), ("mi_heap_set_default(0);", [], 24)]
)
def test_a_linked_in_function_counts_only_if_it_is_called(call, kinds, status):
    """Debian has no static mimalloc, so this stands in for one."""
    source = """
        #include <sys/mman.h>
        void *mi_malloc(long size) { return mmap(0, size, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
        void mi_free(void *block) {}
        void mi_heap_destroy(void *heap) {}
        void mi_heap_set_default(void *heap) {}
        int main(void) { %s for (int i = 0; i < 9; i++) mi_malloc(72); }"""
    result = run("run", "--no-guard", "--", build_text(source % call, "-O0"))
    assert (result.kinds, result.status) == (kinds, status), result.stderr
