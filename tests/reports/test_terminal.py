"""What needs a terminal: colour, the live table, progress and gdb."""

import os
import re
import select
import sys
import termios
from pathlib import Path

import pytest
from harness import (
    USER,
    Child,
    build,
    build_text,
    line_of,
    need,
    run,
    spawn,
    start,
    trace,
    wait_until,
)

SOURCE = "reports/roster.c"
GROWER = """
#include <stdio.h>
#include <stdlib.h>
void *kept;
int main(void) {
    puts("ready"), fflush(stdout);
    while (getchar() != EOF)
        kept = malloc(4321), puts("done"), fflush(stdout);
}
"""


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (50, 160))
        self.unread = self.everything = ""

    def options(self, **env):
        """For a child that has this as its controlling terminal."""
        return dict.fromkeys(("stdin", "stdout", "stderr"), self.slave) | {
            "env": {"TERM": "xterm", "NO_COLOR": "", "DEBUGINFOD_URLS": ""} | env,
            "preexec_fn": lambda: os.close(os.open(os.ttyname(self.slave), os.O_RDWR)),
        }

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        def seen():
            while select.select([self.master], [], [], 0)[0]:
                text = os.read(self.master, 65536).decode(errors="replace")
                self.everything += text
                self.unread = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", self.unread + text)
            return re.search(pattern, self.unread)

        self.unread = self.unread[wait_until(seen, self).end() :]

    def __str__(self):
        return f"more than {self.unread!r}"


@pytest.fixture
def terminal():
    opened = Terminal()
    yield opened
    os.close(opened.master)
    os.close(opened.slave)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_follows_the_terminal_and_no_color(no_color, terminal):
    spawn(
        "report", Path(__file__).with_name("format-1.json"), **terminal.options(NO_COLOR=no_color)
    )
    terminal.expect("Most live memory")
    assert ("\x1b[" in terminal.everything) == (not no_color)


def test_long_work_shows_progress_and_messages_pass_it(terminal):
    script = """
from memtrace.tracer import output, progress
messages = output.Output()
with progress.working(messages, "scanning [red]", 10) as advance:
    advance(4)
    input()
    messages.say("a remark")
"""
    child = Child(sys.executable, "-c", script, **terminal.options())
    terminal.expect(r"memtrace: scanning \[red\].* 40%")
    terminal.type("\n")
    terminal.expect("memtrace: a remark")
    assert child.wait().status == 0


@pytest.mark.ebpf
def test_attach_shows_a_live_table_on_a_terminal_only(terminal):
    target = start(build_text(GROWER))
    tracer = spawn("attach", target.pid, **terminal.options(COLUMNS="80"))
    terminal.expect("memtrace: tracing")
    target.ask("", "done")
    terminal.expect(r"4,321 bytes +1 +1 +program.c:8 in main")
    terminal.type("\x03")
    terminal.expect("memtrace: no problems found")
    assert tracer.wait().status == 0

    tracer = trace("attach", target.pid)
    target.ask("", "done")
    assert not re.search("\x1b|\r|Ctrl-C ends with", tracer.stop().stderr)


@pytest.mark.ptrace
@pytest.mark.parametrize("mode", [pytest.param("--no-guard", marks=pytest.mark.ebpf), "--guard"])
def test_gdb_opens_at_the_bad_free_as_the_programs_user(mode, terminal):
    need("gdb")
    program = build(SOURCE, "-O0", "-w")
    arguments = [mode, "--gdb", "--user", USER.pw_name, "--", program, "twice"]
    tracer = spawn("run", *arguments, **terminal.options())
    terminal.expect("freed a second time")
    terminal.expect(
        rf"(?s)#\d+ .* free_twice \(\) at \S+:{line_of(SOURCE, 'second free')}.*\(gdb\)"
    )
    terminal.type("\x03")
    terminal.expect("Quit")
    terminal.type("print everyone->name\nshell id -un\n")
    terminal.expect(rf'(?s)"hunter2".*{USER.pw_name}')
    terminal.type("set confirm off\nkill\nquit\n")
    done = tracer.wait()
    assert (done.status, done.kinds, done.report["complete"]) == (137, ["double-free"], False)


@pytest.mark.ptrace
def test_gdb_opens_in_the_thread_of_a_fenced_access_and_the_program_runs_on():
    need("gdb")
    source = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
static void *work(void *block) { int marker = 4321; return (void *)(long)((char *)block)[64]; }
int main(void) {
    pthread_t thread;
    char *block = malloc(64);
    pthread_create(&thread, 0, work, block);
    pthread_join(thread, 0);
    puts("ran on");
}
"""
    done = run("run", "--fence", "--gdb", "--", build_text(source, "-O0"), input="print marker\n")
    assert "= 4321" in done.stderr
    assert (done.status, done.stdout, done.kinds) == (23, "ran on\n", ["overflow"])


@pytest.mark.ebpf
def test_gdb_stays_away_from_a_clean_program():
    done = run("run", "--gdb", "--", build(SOURCE, "-O0", "-w"), "none")
    assert (done.status, "gdb" in done.stderr) == (0, False)


def test_a_missing_gdb_is_told_before_the_run(folder):
    done = run("run", "--gdb", "--", "/bin/echo", "ran", env={"PATH": folder})
    assert (done.status, done.stdout) == (125, "")
    assert "apt install gdb" in done.stderr
