import os
import shutil
import signal
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from harness import PROGRAMS, build, build_text, execute, line_of, need, start

from memtrace.binary import isolation, locations
from memtrace.binary.demangle import demangle_all
from memtrace.binary.elf import ElfFile
from memtrace.binary.perf_map import PerfMap
from memtrace.binary.symbols import Symbolizer

SOURCE = "binary/names.cpp"
FULL = [
    ("shop::Cart::add(int)", str(PROGRAMS / SOURCE), line_of(SOURCE, "// innermost"), True),
    ("shop::fill(long)", str(PROGRAMS / SOURCE), line_of(SOURCE, "// inlined here"), False),
]
NAMELESS = [(None, None, None, False)]


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)


def frames_of(program, *roots):
    address = int(execute(program).stdout, 16) - 1
    return Symbolizer(roots).frames(ElfFile.open(program), [address])[0]


def places(program, *roots):
    return [(f.function, f.file, f.line, f.inlined) for f in frames_of(program, *roots)]


def split(folder, *flags, link=False):
    """A stripped program and its debug file."""
    whole, program, debug = build(SOURCE, "-no-pie", *flags), folder / "names", folder / "n.debug"
    execute("objcopy", "--only-keep-debug", "--compress-debug-sections", whole, debug)
    execute("objcopy", "--strip-all", *[f"--add-gnu-debuglink={debug}"] * link, whole, program)
    return program, debug


def move(file, destination):
    destination.parent.mkdir(parents=True)
    return file.rename(destination)


def file_by_build_id(program, debug, root):
    build_id = ElfFile.open(program).build_id
    return move(debug, root / ".build-id" / build_id[:2] / f"{build_id[2:]}.debug")


@pytest.mark.parametrize("flags", ["-gdwarf-5", "-gdwarf-4", "-gz", "-flto", "-O0"])
def test_inlined_calls_have_full_names_and_lines(flags):
    assert places(build(SOURCE, "-no-pie", flags))[-1] == FULL[-1]
    assert [place[1:] for place in places(build(SOURCE, "-no-pie", flags))] == [
        place[1:] for place in FULL
    ]


def test_units_that_the_address_index_leaves_out(folder):
    execute("objcopy", "-R", ".debug_aranges", build(SOURCE, "-no-pie"), folder / "names")
    assert places(folder / "names") == FULL


def test_relative_source_paths_become_absolute(folder):
    execute("g++", "-g", "-O2", "-no-pie", f"./{SOURCE}", "-o", folder / "names", cwd=PROGRAMS)
    assert places(folder / "names") == FULL


def test_the_symbol_table_serves_without_debug_information():
    (frame,) = frames_of(build(SOURCE, "-no-pie", "-g0"))
    assert (frame.function, frame.symbol, frame.file) == (FULL[1][0], "_ZN4shopL4fillEl", None)


@pytest.mark.parametrize("flags", [[], ["-Wl,--build-id=none"]])
def test_debuglink(folder, flags):
    program, debug = split(folder, *flags, link=True)
    assert places(program) == FULL
    debug = move(debug, folder / ".debug" / debug.name)
    assert places(program) == FULL
    shutil.copy(build(SOURCE, "-no-pie", "-O0"), debug)
    assert places(program) == NAMELESS


def test_a_debuglink_to_a_fifo_or_through_a_link_is_not_opened(folder):
    program, debug = split(folder, link=True)
    debug.symlink_to(debug.rename(folder / "elsewhere"))
    assert places(program) == NAMELESS
    debug.unlink()
    os.mkfifo(debug)
    assert places(program) == NAMELESS


def test_debug_folder_by_build_id_is_read_once(folder, monkeypatch):
    program, debug = split(folder)
    assert places(program) == NAMELESS
    debug = file_by_build_id(program, debug, folder)
    assert places(program, str(folder)) == FULL
    monkeypatch.setattr(locations, "isolated_map", lambda _, asked, keep: [None] * len(asked))
    assert places(program, str(folder)) == FULL
    shutil.copy(debug.rename(folder / "old"), debug)
    assert places(program, str(folder)) == [(FULL[1][0], None, None, False)]


def test_entries_that_dwz_moved_out(folder):
    for name, level in ("one", "-O2"), ("two", "-O1"):
        shutil.copy(build(SOURCE, "-no-pie", level), folder / name)
    assert execute(need("dwz"), "-m", "common", "one", "two", cwd=folder).status == 0
    assert places(folder / "one") == FULL


def test_debuginfod(folder, monkeypatch):
    program, debug = split(folder)
    move(debug, folder / "good/buildid" / ElfFile.open(program).build_id / "debuginfo")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("DEBUGINFOD_URLS", f"{url}/empty {url}/good/")
        assert places(program) == FULL
        assert places(build(SOURCE, "-no-pie", "-s", "-O1")) == NAMELESS
        server.shutdown()
    assert places(program) == FULL


def test_the_c_library_goes_by_public_names():
    libc = ElfFile.open("/lib/x86_64-linux-gnu/libc.so.6")
    names = ["strdup", "free", "fopen", "getline"]
    found = Symbolizer().frames(libc, [libc.symbol(name).address for name in names])
    assert [frames[-1].function for frames in found] == names


def test_rust_names():
    expected = {
        "_ZN4core3ptr45drop_in_place$LT$alloc..vec..Vec$LT$T$GT$$GT$17h0123456789abcdefE": (
            "core::ptr::drop_in_place<alloc::vec::Vec<T>>"
        ),
        "_ZN3app4main28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE": "app::main::{{closure}}",
        "_RNvNtCs1234_3app5cache6insert": "app::cache::insert",
    }
    assert demangle_all([*expected, "plain", "_Zinvalid"]) == expected


def test_a_name_whose_parameters_cannot_be_read():
    symbol = (
        "_ZSt11make_sharedI6PersonJEESt10shared_ptrINSt9enable_ifIXntsrSt8is_arrayIT_E5valueES4_E4"
        "typeEEDpOT0_"
    )
    assert "std::make_shared<Person>" in demangle_all([symbol])[symbol]


def test_a_file_that_was_overwritten_gives_no_wrong_names(folder):
    elf = ElfFile.open(shutil.copy(build(SOURCE), folder / "names"))
    address = elf.symbol("main").address
    shutil.copy(build(SOURCE, "-O0"), folder / "names")
    ((frame,),) = Symbolizer().frames(elf, [address])
    assert (frame.function, frame.line, frame.offset) == (None, None, address)


def test_a_name_that_crashes_the_demangler_costs_only_itself():
    assert demangle_all(["_Z1f" + "P" * 1_000_000 + "i", "_Z1gv"])["_Z1gv"] == "g()"


def test_an_isolated_child_can_crash_hang_and_open_nothing():
    def answer(question):
        if question == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if question == "hang":
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            signal.pause()
        return os.open("/", os.O_RDONLY) if question == "open" else question

    questions = ["a", "crash", "open", "b", "hang", "c"]
    assert isolation.isolated_map(answer, questions) == ["a", None, None, "b", None, None]


def test_perf_map(folder):
    source = '#include <stdio.h>\nint main(void) { puts("ready"); fflush(stdout); getchar(); }'
    target = start(build_text(source))
    path = Path(f"/tmp/perf-{target.pid}.map")
    text = (
        b"\xef\xbb\xbf10 8 first\r\n\n1000 100 old\njunk\n0x1000 0x10 JS:*new a.js:1\n2000 1 \xff"
    )
    (folder / "secret").write_bytes(text)
    try:
        path.symlink_to(folder / "secret")
        perf_map = PerfMap(target.pid)
        assert perf_map.names([0x1000]) == {}
        path.unlink()
        path.write_bytes(text)
        perf_map.find_file()
    finally:
        path.unlink()
    target.finish()
    assert perf_map.names([0x10, 0x100F, 0x1010, 0x1100, 0x2000]) == {
        0x10: "first",
        0x100F: "JS:*new a.js:1",
        0x1010: "old",
        0x2000: "\\xff",
    }
