import os
import shutil
import signal

import pytest
from harness import USER, build, build_text, execute, functions, need, run, spawn, wait_until

from memtrace.process import procfs

pytestmark = [pytest.mark.ebpf, pytest.mark.ptrace]

PROBES = ["run", "--no-guard"]


def puppet():
    return build("core/puppet.c", "-w")


def orders(*lines):
    return "".join(f"{line}\n" for line in lines)


def test_the_program_sees_what_it_would_without_memtrace():
    script = "env | sort; grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; ulimit -n; cat; exit 7"
    options = {"input": "typed", "cwd": "/", "env": {"LANG": "C", "LC_ALL": ""}}
    plain = execute("sh", "-c", script, **options)
    traced = run("--", "sh", "-c", script, **options)
    assert (traced.status, traced.stdout) == (7, plain.stdout)


def test_a_kill_gives_no_scan_but_still_the_sites():
    result = run(*PROBES, "--", puppet(), input=orders("keep", "leak", "crash"))
    assert (result.status, result.kinds, result.report["complete"]) == (137, [], False)
    assert "SIGKILL" in result.report["gaps"][0]
    assert functions(result.report["sites"][0]["stack"])[0] == "keep"


@pytest.mark.parametrize("first", ["nothing", "block signals"])
def test_the_program_is_held_back_while_the_reader_is_away(first):
    tracer = spawn(*PROBES, "--", puppet())
    tracer.expect("ready")
    tracer.ask(first, "done")
    (keeper,) = procfs.children(tracer.pid)
    (program,) = procfs.children(keeper)
    tracer.ask("leak", "done")
    tracer.signal(signal.SIGSTOP)
    tracer.send("churn")
    wait_until(lambda: procfs.status(program)["State"][0] == "t")
    tracer.signal(signal.SIGCONT)
    result = tracer.finish()
    assert result.report["complete"] and result.kinds == ["leak"]
    assert result.report["summary"]["allocations"] > 500_000


def test_a_program_started_with_signals_blocked_is_traced_from_its_start():
    def block():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])

    result = run(*PROBES, "--", puppet(), "leak", preexec_fn=block)
    assert [found["count"] for found in result.findings()] == [10]
    masks = run(*PROBES, "--", "grep", "SigBlk", "/proc/self/status", preexec_fn=block)
    assert int(masks.stdout.split()[1], 16) == 1 << signal.SIGURG - 1


@pytest.mark.parametrize("links", ["multi", "perf"])
def test_a_leak_inherited_through_fork_is_reported_once(links):
    lines = orders("leak", "fork", "vfork", "fork", "end the main thread", "keep")
    result = run(*PROBES, "--", puppet(), input=lines, env={"MEMTRACE_UPROBES": links})
    assert [(found["kind"], found["count"]) for found in result.findings()] == [("leak", 10)]
    assert result.report["complete"]


@pytest.mark.parametrize(
    ("mode", "whole_group"), [("--no-guard", False), ("--no-guard", True), ("--guard", False)]
)
def test_a_signal_reaches_the_program_once(mode, whole_group):
    source = """
        #include <signal.h>
        #include <stdio.h>
        #include <unistd.h>
        static volatile int count;
        static void note(int number) { count++; write(1, "got\\n", 4); }
        int main(void) {
            signal(SIGINT, note);
            signal(SIGTERM, note);
            write(1, "ready\\n", 6);
            getchar();
            return count;
        }"""
    tracer = spawn(mode, "--", build_text(source, "-w"))
    tracer.expect("ready")
    (os.killpg if whole_group else os.kill)(tracer.pid, signal.SIGINT)
    tracer.expect("got")
    tracer.signal(signal.SIGTERM)  # passed on after the other, so that one has been dealt with
    tracer.expect("got")
    assert tracer.finish().status == 2


def test_memtrace_stops_and_continues_with_the_program():
    tracer = spawn(*PROBES, "--", "sh", "-c", "kill -STOP $$; echo continued")
    wait_until(lambda: procfs.status(tracer.pid)["State"][0] == "T")
    assert tracer.stdout == ""
    os.killpg(tracer.pid, signal.SIGCONT)
    assert tracer.wait().stdout == "continued\n"


def test_the_program_runs_on_when_memtrace_is_killed():
    tracer = spawn(*PROBES, "--", puppet())
    tracer.expect("ready")
    tracer.send("churn")
    tracer.signal(signal.SIGKILL)
    tracer.send("exec and leak")
    wait_until(lambda: tracer.stdout.count("done") == 2)


@pytest.mark.root
@pytest.mark.parametrize("how", ["option", "sudo"])
def test_the_program_runs_as_the_ordinary_user(how, folder):
    options = ["--user", USER.pw_name] if how == "option" else []
    env = {"SUDO_UID": USER.pw_uid} if how == "sudo" else {}
    result = run(*options, "--", "sh", "-c", "id -u; id -G; echo $HOME", env=env, cwd=folder)
    assert result.stdout.split() == [str(USER.pw_uid), str(USER.pw_gid), USER.pw_dir]
    assert f"as {USER.pw_name}" in result.stderr
    assert result.report_path.stat().st_uid == USER.pw_uid


def test_leaks_of_system_children_are_only_counted():
    command = ["sh", "-c", f"{need('gcc')} -E -x c -o /dev/null /dev/null; {puppet()} leak; true"]
    result = run(*PROBES, "--", *command)
    assert [found["program"] for found in result.findings()] == [str(puppet())]
    assert result.report["summary"]["system_leaks"] > 0
    assert len(run(*PROBES, "--all-children", "--", *command).findings()) > 1
    picked = run(*PROBES, "--only", "pup*", "--", *command)
    assert [process["program"] for process in picked.report["processes"]] == [str(puppet())]
    assert run(*PROBES, "--only", "typo", "--", *command).status == 24


@pytest.mark.parametrize("kind", ["setuid", "sanitizer", "32-bit"])
def test_a_child_that_cannot_be_checked_is_let_go_and_is_a_gap(kind, folder):
    flags = {"setuid": [], "sanitizer": ["-fsanitize=address"], "32-bit": ["-m32"]}[kind]
    source = '#include <stdio.h>\nint main(void) { puts("ran"); }'
    program = folder / "child"
    shutil.copy(build_text(source, *flags), program)
    program.chmod(0o4755 if kind == "setuid" else 0o755)
    result = run(*PROBES, "--", "sh", "-c", f"{program} && true")
    assert (result.status, result.stdout) == (24, "ran\n")
    assert kind in result.report["gaps"][0]
    refused = run(*PROBES, "--", program)
    assert (refused.status, refused.stdout) == (125, "") and kind in refused.stderr


def test_a_child_that_outlives_the_program_is_scanned_and_is_a_gap():
    result = run(*PROBES, "--", puppet(), input=orders("start a child"))
    assert result.status == 24 and "outlived" in result.report["gaps"][0]
    assert all(process["scanned"] for process in result.report["processes"])


def test_threads_that_exit_as_the_process_does_leave_nothing_hanging():
    source = """
        #include <pthread.h>
        #include <stdlib.h>
        #include <sys/syscall.h>
        #include <sys/wait.h>
        #include <unistd.h>
        volatile int go;
        void *end_all(void *delay) {
            while (!go) {}
            for (volatile long i = 0; i < (long)delay; i++) {}
            exit(0);
        }
        int main(void) {
            pthread_t thread;
            for (long round = 0; round < 12; round++, wait(NULL))
                if (!fork()) {
                    pthread_create(&thread, NULL, end_all, (void *)(round * 3000));
                    go = 1;
                    syscall(SYS_exit, 0);
                }
        }"""
    result = run(*PROBES, "--", build_text(source))
    assert (result.status, result.kinds, len(result.report["processes"])) == (0, [], 13)


def test_a_stack_passes_a_frame_larger_than_the_copy():
    source = """
        #include <stdlib.h>
        void *volatile sink;
        __attribute__((noipa)) void wide(void) { volatile char room[1 << 20]; room[0] = 0; sink = malloc(8); sink = 0; }
        int main(void) { wide(); return 0; }"""
    (leak,) = run(*PROBES, "--", build_text(source)).findings()
    assert functions(leak["stacks"]["allocated"])[:2] == ["wide", "main"]


@pytest.mark.parametrize(
    "holder",
    [
        "void **own = sbrk(4096); own[9] = malloc(48); free(malloc(1 << 16));",
        "void **page = mmap(0, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); *page = malloc(48); mprotect(page, 4096, 0);",
        "void **page = mmap(0, 4096, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0); *page = malloc(48); if (fork()) wait(0);",
        "char *code = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); *(void **)(code + 3) = malloc(48);",
        "atexit(quit);",
    ],
)
def test_unusual_roots_hold_their_blocks(holder):
    source = f"""
        #include <stdlib.h>
        #include <sys/mman.h>
        #include <sys/wait.h>
        #include <unistd.h>
        void quit(void) {{ void *volatile block = malloc(48); _exit(0); }}
        __attribute__((noipa)) void hold(void) {{ void *volatile first = malloc(1); free(first); {holder} }}
        int main(void) {{ hold(); return 0; }}"""
    result = run(*PROBES, "--", build_text(source, "-w"))
    assert (result.status, result.kinds) == (0, [])


def test_an_untouched_shared_mapping_stays_untouched():
    source = """
        #include <stdlib.h>
        #include <sys/mman.h>
        void *volatile kept;
        int main(int argc, char **argv) {
            kept = malloc(8);
            return mmap(0, 1ul << 40, 3, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == MAP_FAILED;
        }"""
    assert run(*PROBES, "--", build_text(source), timeout=30).status == 0


def test_still_reachable_leaves_out_the_runtimes_own_blocks():
    source = """
        #include <clocale>
        #include <cstdio>
        #include <cstring>
        #include <iostream>
        char *volatile text;
        int main() { setlocale(LC_ALL, "C.UTF-8"); std::cout << "hi\\n"; text = strdup("four"); fopen("/", "r"); }"""
    program = build_text(source, name="program.cpp")
    result = run(*PROBES, "--fail-on", "still-reachable", "--", program)
    assert (result.status, result.kinds) == (23, ["still-reachable"] * 2)
    assert 5 in [found["bytes"] for found in result.findings()]


def test_where_only_ptrace_is_forbidden_the_guard_takes_over():
    sandbox = [build("guard/sandbox.c"), "ptrace"]
    result = run("--", puppet(), "leak", under=sandbox)
    assert (result.report["source"], result.kinds) == ("guard", ["leak"])
    assert run(*PROBES, "--", puppet(), "leak", under=sandbox).status == 125
