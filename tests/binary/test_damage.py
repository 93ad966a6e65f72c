"""Damaged files cost symbols and frames, never an exception."""

import os
import random
import shutil
from pathlib import Path

import pytest
from harness import build, execute

from memtrace.binary.allocators import find_allocators, is_sanitized, mapping_functions
from memtrace.binary.elf import ElfFile
from memtrace.binary.perf_map import PerfMap
from memtrace.binary.placement import probe_site, return_sites
from memtrace.binary.symbols import Symbolizer
from memtrace.binary.unwind import rule_at, saved_registers

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))
PARTS = [
    ".eh_frame", ".eh_frame_hdr", ".dynamic", ".dynsym", ".symtab", ".strtab", ".shstrtab",
    ".note.gnu.build-id", ".text", ".debug_info", ".debug_line", ".debug_abbrev", ".debug_rnglists",
    ".gnu_debuglink",
]  # fmt: skip
EXTREMES = [b"\0" * 8, b"\xff" * 8, b"\xff" * 4, b"\xff" * 7 + b"\x7f", b"\x80" * 8]


def use_everything(elf, addresses):
    assert isinstance(elf.build_id, str | None)
    assert isinstance(elf.interpreter or elf.soname, str | None)
    assert not is_sanitized(elf)
    assert len(mapping_functions(elf)) <= 3
    for allocator in find_allocators(elf):
        assert len(allocator.internal_code) < 1000
        for function in allocator.functions[::4]:
            for site in [probe_site(elf, function), *return_sites(elf, function)]:
                assert elf.file_offset(site) >= 0
    for address in addresses:
        assert 0 < rule_at(elf, address) < 1 << 32
        assert len(saved_registers(elf, address)) <= 6
    assert all(Symbolizer().frames(elf, addresses))


def damaged(original, places, generator):
    data = bytearray(original)
    for _ in range(generator.choice([1, 4, 40])):
        start, size = generator.choice(places)
        at = start + generator.randrange(size)
        if generator.random() < 0.5:
            data[at] = generator.randrange(256)
        else:
            junk = generator.choice(EXTREMES)
            data[at & -4 : (at & -4) + len(junk)] = junk
    return data[: generator.randrange(len(data))] if generator.random() < 0.1 else data


@pytest.mark.parametrize("name", ["program", "no index", "allocator"])
def test_damaged_files(name, tmp_path, monkeypatch):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    path = {
        "program": build("binary/names.cpp"),
        "no index": build("binary/frames.c", "-Wl,--no-eh-frame-hdr"),
        "allocator": "/usr/lib/x86_64-linux-gnu/libmimalloc.so",
    }[name]
    sound, generator = ElfFile.open(path), random.Random(name)
    original, text = sound.bytes_at(0, 1 << 30), sound.section(".text")
    places = [(part.offset, part.size) for part in map(sound.section, PARTS) if part]
    places += [(0, 64), (64, 700), (64, 700), (len(original) - 2000, 2000)]
    for _ in range(ROUNDS):
        (tmp_path / "damaged").write_bytes(damaged(original, places, generator))
        addresses = [text.address + generator.randrange(text.size) for _ in range(12)]
        use_everything(ElfFile.open(tmp_path / "damaged"), [*addresses, 0, -1, (1 << 64) - 1])


def test_damaged_perf_maps():
    original = b"".join(b"%x 20 function %d\n" % (16 * n, n) for n in range(50))
    path, generator = Path(f"/tmp/perf-{os.getpid()}.map"), random.Random(0)
    path.touch(exist_ok=False)
    try:
        perf_map = PerfMap(os.getpid())
        for _ in range(ROUNDS):
            path.write_bytes(damaged(original, [(0, len(original))], generator))
            assert all(name.encode() for name in perf_map.names(range(900)).values())
        path.write_bytes(original)
        assert perf_map.names([15, 16]) == {15: "function 0", 16: "function 1"}
    finally:
        path.unlink()


def test_a_file_truncated_while_it_is_open(folder):
    path = shutil.copy(build("binary/names.cpp"), folder)
    main, elf = ElfFile.open(path).symbol("main"), ElfFile.open(path)
    os.truncate(path, 0)
    use_everything(elf, [main.address])
    assert elf.symbol("main") is None


def test_a_library_without_section_headers(folder):
    data = bytearray(ElfFile.open("/lib/x86_64-linux-gnu/libc.so.6").bytes_at(0, 1 << 30))
    data[60:64] = bytes(4)
    (folder / "libc").write_bytes(data)
    elf = ElfFile.open(folder / "libc")
    (allocator,) = find_allocators(elf)
    assert (allocator.name, elf.soname) == ("glibc", "libc.so.6")
    assert elf.build_id in execute("readelf", "-n", "/lib/x86_64-linux-gnu/libc.so.6").stdout
    assert rule_at(elf, allocator.functions[0].address) == 1 | 1 << 13
