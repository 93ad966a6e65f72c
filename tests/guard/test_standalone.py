"""The library with no memtrace running, and its API."""

import re
import signal

import pytest
from harness import build, build_text, execute, line_of, run
from hypothesis import given, settings
from hypothesis import strategies as st

from memtrace.capture.guard.library import library_path
from memtrace.capture.guard.settings import SETTINGS, Settings
from memtrace.errors import MemtraceError

HELLO = {
    "hello.c": '#include <stdio.h>\nint main() { printf("hello %d\\n", 1); }',
    "hello.cpp": '#include <iostream>\nint main() { std::cout << "hello 1" << std::endl; }',
}


def preloaded(*command, guard=""):
    return execute(*command, env={"LD_PRELOAD": library_path(), "MEMTRACE_GUARD": guard})


def errors(*arguments, guard=""):
    return preloaded(build("guard/errors.c", "-w"), *arguments, guard=guard)


@pytest.fixture(scope="module")
def flags():
    return run("guard", "--cflags", "--libs").stdout.split()


@pytest.mark.parametrize("name", HELLO)
def test_hello_world_has_no_blocks_left(name):
    result = preloaded(build_text(HELLO[name], name=name))
    assert (result.status, result.stdout) == (0, "hello 1\n")
    assert re.match(r"memtrace: .* process \d+\n", result.stderr)
    assert "memtrace: 0 blocks still allocated" in result.stderr


def test_the_path_is_the_librarys():
    assert run("guard", "--path").stdout == f"{library_path()}\n"


def test_the_summary_says_where_blocks_are_from():
    stderr = errors("leak", 100).stderr
    assert "2 allocations, 1 free" in stderr
    assert "peak 4196 bytes, 4272 with padding" in stderr
    assert re.search(r"100 bytes in 1 block allocated at\n +leak \(.*\n +main \(", stderr)


def test_the_summary_survives_a_program_that_closes_stderr():
    assert "still allocated" in preloaded("ls").stderr


def test_it_halts_at_the_first_error_unless_told_not_to():
    result = errors("overflow")
    assert (result.status, result.stdout) == (-signal.SIGTRAP, "")
    assert "overflow: write at offset 24 of a block of 24 bytes" in result.stderr
    assert errors("overflow", guard="halt=off").stdout == "done\n"


def test_a_wider_redzone_catches_a_farther_write():
    assert "offset 124" in errors("far_overflow", guard="redzone-after=128").stderr


def test_the_log_takes_all_messages(folder):
    result = errors("double_free", guard=f"log={folder}/a\\,b")
    assert result.stderr == ""
    assert "double-free" in (folder / "a,b").read_text()


def test_it_fits_in_a_small_address_space():
    program = build("guard/errors.c", "-w")
    result = preloaded("sh", "-c", f"ulimit -v 131072; exec {program} many_blocks")
    assert (result.status, result.stdout) == (0, "done\n")


def test_memory_that_one_size_has_left_is_given_back():
    source = """
        #include <stdlib.h>
        #include <stdio.h>
        void *volatile blocks[100000];
        int main(void) {
            for (int size = 100; size < 20000; size += size / 4) {
                for (int i = 0; i < 10000000 / size; i++) blocks[i] = malloc(size);
                for (int i = 0; i < 10000000 / size; i++) free(blocks[i]);
            }
            FILE *status = fopen("/proc/self/statm", "r");
            long pages;
            return fscanf(status, "%*d %ld", &pages) != 1 || pages > 100000000 / 4096;
        }
    """
    assert preloaded(build_text(source)).status == 0  # it has had 240 MB in all


def test_a_misspelt_setting_is_named():
    result = errors("leak", guard="fence,redzone-aftre=32")
    assert (result.status, result.stdout) == (125, "")
    assert '"redzone-aftre"' in result.stderr


_VALUES = st.sampled_from(
    ["", "=", "=on", "=0", "=1", "=0x1F", "=256", "=64K", "=17g", "=-1", "=k"]
)
_ITEMS = st.tuples(st.sampled_from([*SETTINGS.keys() - {"log", "halt-at"}, "", "x"]), _VALUES)


@settings(max_examples=80, deadline=None)
@given(_ITEMS, st.sampled_from(["", " ", ",", "\r\n"]))
def test_the_library_and_memtrace_accept_the_same_settings(item, padding):
    text = padding + "".join(item) + padding
    try:
        accepted = Settings(text)
    except MemtraceError:
        accepted = None
    assert preloaded("true", guard=text).status == (0 if accepted else 125)
    assert not accepted or Settings(str(accepted)).values == accepted.values


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_the_api(flags, compiler):
    program = build("guard/api.c", *flags, compiler=compiler)
    result = execute(program, env={"MEMTRACE_GUARD": "halt=off"})
    lines = ["grew by 15 in 2", "left 2", "top 100000, peak 1", "mine 0", "all 1", "pointers 0 1"]
    assert result.stdout.splitlines()[:6] == lines
    assert "log: memtrace: limit: a block of 150000 bytes" in result.stdout
    assert f"api.c:{line_of('guard/api.c', 'after the thread')}: after the thread" in result.stderr
    listed = r"thread \d+, number \d+ in the thread and \d+ in the process: 12 bytes at 0x\w+: "
    assert re.search(listed + '"hello there"', result.stderr)
    assert re.search(listed + "68 65 6c", result.stderr)


def test_halting_at_a_serial_number(flags):
    result = execute(build("guard/api.c", *flags, compiler="gcc"), 2)
    assert result.status == -signal.SIGTRAP
    assert result.stderr.endswith("made one\nmemtrace: halting at allocation 2\n")


def test_what_the_api_finds_is_in_the_report(flags):
    result = run("run", "--guard", "--", build("guard/api.c", *flags, compiler="gcc"))
    assert result.kinds == ["limit", "overflow"]


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_unless_enabled_the_api_compiles_to_nothing(flags, compiler):
    strict = ["-O0", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    result = execute(build("guard/api.c", flags[0], *strict, compiler=compiler))
    assert (result.status, result.stderr) == (0, "made one\n")
