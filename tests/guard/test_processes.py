"""Following programs, with ptrace and without, and leaving them unharmed."""

import shutil
import signal

import pytest
from harness import ROOT, build, build_text, execute, need, run, spawn, start, trace, wait_until

from memtrace.capture.guard.library import library_path

CASES = ROOT / "tests" / "cases" / "heap"


def errors(*flags):
    return build("guard/errors.c", "-w", *flags)


@pytest.fixture(params=["ptrace", "no ptrace"])
def under(request):
    return [] if request.param == "ptrace" else [build("guard/sandbox.c"), "ptrace"]


def sandboxed(*command):
    return run("--", *command, under=[build("guard/sandbox.c"), "ptrace"], as_user=True)


def test_an_ordinary_user_gets_the_guard_unasked():
    result = run("--", errors(), "overflow", as_user=True)
    assert (result.report["source"], result.kinds) == ("guard", ["overflow"])
    assert run("run", "--no-guard", "--", errors(), "overflow", as_user=True).status == 125


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ("leak_stale_pointers.c", ["leak", "leak"]),
        ("leak_in_forked_child.c", ["leak"]),
        ("leak_after_exec.c", ["leak"]),
        ("double_free.c", ["double-free"]),
        ("clean_held_by_frames_at_exit.c", []),
        ("clean_threads_moving_realloc.c", []),
        ("clean_main_thread_exits_first.c", []),
    ],
)
def test_without_ptrace_a_single_thread_is_scanned(case, kinds):
    result = sandboxed(build(CASES / case, "-w"))
    assert (result.kinds, result.report["gaps"]) == (kinds, [])


def test_without_ptrace_running_threads_mean_no_scan():
    result = sandboxed(build(CASES / "clean_held_by_running_threads.c"))
    assert (result.kinds, result.status) == ([], 24)
    assert "no leak scan" in result.stderr


def test_a_cleared_environment_is_followed(under):
    result = run("run", "--guard", "--", "env", "-i", errors(), "double_free", under=under)
    assert "double-free" in result.kinds


def test_a_static_child_is_a_gap(under):
    script = f"{errors('-static')} leak; true"
    result = run("run", "--guard", "--", "sh", "-c", script, under=under)
    assert (result.status, result.stdout) == (24, "done\n")
    assert "static" in result.report["gaps"][0]


def test_static_and_setuid_programs_are_refused(folder):
    setuid = folder / "setuid"
    shutil.copy(errors(), setuid)
    setuid.chmod(0o4755)
    for program, reason in [(errors("-static"), "statically linked"), (setuid, "setuid")]:
        result = run("run", "--guard", "--", program, "leak")
        assert (result.status, result.stdout) == (125, "")
        assert reason in result.stderr


OWN_MALLOC = """
    #include <stdlib.h>
    #include <string.h>
    static _Alignas(16) char pool[1 << 16], *next = pool;
    void *malloc(size_t size) { return (next += size + 15 & -16) - (size + 15 & -16); }
    void *realloc(void *old, size_t size) { return memmove(malloc(size), old, size); }
    void free(void *block) {}
    int main(void) { return !reallocarray(strdup("text"), 2, 8); }
"""
JEMALLOC = """
    void *mallocx(unsigned long, int), *malloc(unsigned long), free(void *), dallocx(void *, int);
    int main(void) { free(mallocx(8, 0)); dallocx(malloc(8), 0); }
"""


@pytest.mark.parametrize(
    ("source", "flags"), [(OWN_MALLOC, []), (JEMALLOC, ["-l:libjemalloc.so.2"])]
)
def test_another_allocator_is_a_gap_and_no_finding(source, flags):
    result = run("run", "--guard", "--", build_text(source, "-fno-builtin", *flags))
    assert (result.kinds, result.status) == ([], 24)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_a_sanitized_child_runs_unchecked(sanitizer):
    script = f"ASAN_OPTIONS=detect_leaks=0 {errors(f'-fsanitize={sanitizer}')} nothing; true"
    result = run("run", "--guard", "--", "sh", "-c", script)
    assert (result.status, result.stdout) == (24, "done\n")


def test_a_private_copy_of_the_cxx_runtime_is_no_mismatch():
    plugin = "int *exchange(int *old) { delete old; return new int; }"
    hidden = ["-shared", "-fPIC", "-s", "-static-libstdc++", "-Wl,--exclude-libs,ALL"]
    library = build_text(plugin, *hidden, name="plugin.cpp")
    host = "int *exchange(int *); int main() { delete exchange(new int); }"
    assert run("run", "--guard", "--", build_text(host, library, name="host.cpp")).status == 0


def test_free_looked_up_in_libc_is_the_guards():
    source = """
        #include <dlfcn.h>
        #include <string.h>
        int main(int argc, char **argv) {
            void (*release)(void *) = dlsym(dlopen("libc.so.6", RTLD_NOW), "free");
            release(strdup(argv[0]));
        }
    """
    assert run("run", "--guard", "--", build_text(source)).status == 0


def test_the_program_runs_on_when_memtrace_is_killed():
    tracer = spawn("run", "--guard", "--", build("guard/server.c", "-w"))
    tracer.expect("ready")
    tracer.signal(signal.SIGKILL)
    tracer.wait()
    tracer.send("churn")  # more than the ring holds
    wait_until(lambda: "ok" in tracer.stdout)


def test_real_programs_are_unchanged_and_clean(folder):
    (folder / "main.c").write_text('#include <stdio.h>\nint main(void) { puts("built"); }')
    (folder / "Makefile").write_text(
        "all:\n"
        "\tgcc -O2 main.c -o main && ./main\n"
        "\tgit init -q && git add main.c && git ls-files -s\n"
        "\t/usr/bin/python3 -c 'import json, os; os.system(f\"echo {json.dumps(1)}\")'\n"
        "\tsqlite3 :memory: 'select upper(\"a\") || 1'\n"
    )
    for program in ("git", "sqlite3"):
        need(program)
    result = run("run", "--guard", "--", need("make"), cwd=folder)
    assert result.stdout == execute("make", cwd=folder).stdout
    assert ({*result.kinds} - {"leak", "indirect-leak"}, result.report["gaps"]) == (set(), [])


@pytest.mark.ptrace
@pytest.mark.parametrize("settings", ["halt=off", "halt=off,fence"])
def test_attach_takes_the_guards_blocks_and_findings(settings):
    environment = {"LD_PRELOAD": library_path(), "MEMTRACE_GUARD": settings}
    target = start(build("guard/server.c", "-w"), env=environment)
    for order in ("leak", "overflow", "twice", "stale"):
        target.ask(order, "ok")
    tracer = trace("attach", target.pid)
    target.ask("leak", "ok")
    result = tracer.stop()
    assert result.kinds == ["double-free", "leak", "overflow", "use-after-free"]
    assert (result.report["source"], result.findings("leak")[0]["count"]) == ("guard", 2)
    assert target.finish().status == 0
