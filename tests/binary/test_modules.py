import os
import shutil
from pathlib import Path

import pytest
from harness import build, build_text, start, wait_until

from memtrace.process.mappings import read_mappings
from memtrace.process.modules import ElfFiles, ModuleMap


def plugin(value=1):
    return build_text(f"int entry(void) {{ return {value}; }}", "-shared", "-fPIC")


def load(target, path):
    return int(target.ask(path, "done").split()[1], 16)


def name_at(modules, address):
    module = modules.find(address)
    return module and module.elf.symbol_at(address - module.bias).name


@pytest.mark.parametrize("main_thread_exits", [False, True])
def test_libraries_come_and_go(main_thread_exits):
    target = start(build("binary/plugins.c"), *["exit"] * main_thread_exits)
    wait_until(lambda: bool(Path(f"/proc/{target.pid}/maps").read_text()) != main_thread_exits)
    modules = ModuleMap(ElfFiles())
    names = {Path(module.elf.path).name for module in modules.refresh(target.pid)}
    assert {"plugins", "libc.so.6", "[vdso]"} <= names
    address = load(target, plugin())
    assert [module.elf.path for module in modules.refresh(target.pid)] == [str(plugin())]
    forked = modules.copy()
    target.ask("", "done")
    assert modules.refresh(target.pid) == []
    assert (name_at(modules, address), name_at(forked, address)) == (None, "entry")
    target.finish()
    assert read_mappings(target.pid) == forked.refresh(target.pid) == []
    assert name_at(forked, address) == "entry"


def test_a_replaced_library_is_never_mistaken_for_the_loaded_one(folder):
    target, modules = start(build("binary/plugins.c")), ModuleMap(ElfFiles())
    path = Path(shutil.copy(plugin(), folder / "plugin"))
    address = load(target, path)
    path.unlink()
    shutil.copy(plugin(2), path)
    modules.refresh(target.pid)
    if module := modules.find(address):
        assert module.elf.path == str(path)
        assert module.elf.bytes_at(0, 1 << 20) == plugin().read_bytes()
    else:
        assert os.geteuid() != 0
        assert modules.unreadable == {f"{path} (deleted)"}


def test_odd_bytes_in_a_path(folder):
    path = shutil.copy(build("binary/plugins.c"), folder / os.fsdecode(b"a b\xff\r\nc"))
    modules = ModuleMap(ElfFiles())
    modules.refresh(start(path).pid)
    assert f"{folder}/a b\\xff\r\\012c" in [module.elf.path for module in modules]


def test_files_are_shared_between_processes_and_closed_after_use():
    targets = [start(build("binary/plugins.c")) for _ in range(2)]
    before = len(list(Path("/proc/self/fd").iterdir()))
    files = ElfFiles()
    first, second = ({m.elf for m in ModuleMap(files).refresh(each.pid)} for each in targets)
    assert first == second
    del files, first, second
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
