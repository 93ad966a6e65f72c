"""The ELF files that a process has loaded, and where."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from memtrace.binary.elf import PF_X, ElfFile
from memtrace.binary.paths import Root, open_below, reopen_regular
from memtrace.process.mappings import Mapping, read_mapped_paths
from memtrace.process.x86_64 import PAGE

_DELETED = " (deleted)"
_NO_FILES = ("/dev/", "/anon_hugepage", "[")
_OUR_OWN = "/memfd:memtrace-"  # the gate is no part of the program
_RECENT_FILES = 128


class Module(NamedTuple):
    elf: ElfFile
    bias: int  # an address in the process, less the same address in the file
    start: int
    end: int


class ElfFiles:
    """Opens the file behind a mapping once per run, however many processes map it.

    A file stays open while anything refers to it, and a few more for the next process. As long as
    it is open, no other file can take its inode.
    """

    def __init__(self) -> None:
        self._open: WeakValueDictionary[object, ElfFile] = WeakValueDictionary()
        self._recent: dict[object, ElfFile] = {}
        self._roots: WeakValueDictionary[object, Root] = WeakValueDictionary()

    def open(self, thread: int, mapping: Mapping, path: bytes) -> ElfFile | None:
        try:
            if mapping.path == "[vdso]":
                return self._vdso(thread, mapping)
            descriptor = _open_mapped(thread, mapping, path)
        except OSError:
            return None
        status = os.fstat(descriptor)
        # A program that is copied over an older one keeps that one's inode.
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        if elf := self._open.get(key):
            os.close(descriptor)
        else:
            elf = ElfFile(descriptor, mapping.path.removesuffix(_DELETED), self._root(thread))
        return self._keep(key, elf)

    def _root(self, thread: int) -> Root | None:
        link = Path(f"/proc/{thread}/root")
        try:
            status = link.stat()
            namespace = Path(f"/proc/{thread}/ns/mnt").readlink()
            if link.samefile("/") and namespace == Path("/proc/self/ns/mnt").readlink():
                return None
            key = status.st_dev, status.st_ino, namespace
            return self._roots.get(key) or self._roots.setdefault(
                key, Root(os.open(link, os.O_PATH))
            )
        except OSError:
            return None

    def _vdso(self, thread: int, mapping: Mapping) -> ElfFile:
        memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
        try:
            image = os.pread(memory, mapping.end - mapping.start, mapping.start)
        finally:
            os.close(memory)
        if not (elf := self._open.get(image)):
            descriptor = os.memfd_create("vdso")
            os.write(descriptor, image)
            elf = ElfFile(descriptor, mapping.path)
        return self._keep(image, elf)

    def _keep(self, key: object, elf: ElfFile) -> ElfFile:
        self._recent.pop(key, None)
        self._open[key] = self._recent[key] = elf
        if len(self._recent) > _RECENT_FILES:
            del self._recent[next(iter(self._recent))]
        return elf


def _open_mapped(thread: int, mapping: Mapping, path: bytes) -> int:
    # /proc/TID is there for every thread, though unlisted, and unlike task/TID has map_files.
    folder = f"/proc/{thread}"
    with suppress(OSError):  # takes CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE
        link = f"{folder}/map_files/{mapping.start:x}-{mapping.end:x}"
        return _checked(reopen_regular(os.open(link, os.O_PATH)), mapping)
    with suppress(OSError):  # reaches a deleted program
        return _checked(reopen_regular(os.open(f"{folder}/exe", os.O_PATH)), mapping)
    with suppress(OSError):
        return _checked(open_below(f"{folder}/root", path), mapping)
    # After chroot, paths are still shown from our own root.
    return _checked(open_below("/", path), mapping)


def _checked(descriptor: int, mapping: Mapping) -> int:
    # Devices are not compared: on overlayfs and btrfs, stat and maps give different ones.
    if os.fstat(descriptor).st_ino != mapping.inode:
        os.close(descriptor)
        raise OSError("another file has taken the name")
    return descriptor


class ModuleMap:
    def __init__(self, files: ElfFiles) -> None:
        self._files = files
        self._modules: list[Module] = []
        self._by_mapping: dict[tuple[int, int, int, int], Module | None] = {}
        self.unreadable: set[str] = set()  # files with code that could not be opened

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    @property
    def is_x86_64(self) -> bool:
        return all(module.elf.is_x86_64 for module in self._modules)

    def copy(self) -> "ModuleMap":
        twin = ModuleMap(self._files)
        twin._modules, twin._by_mapping = self._modules, self._by_mapping
        twin.unreadable = set(self.unreadable)
        return twin

    def find(self, address: int) -> Module | None:
        after = bisect_right(self._modules, address, key=attrgetter("start"))
        return (
            self._modules[after - 1] if after and address < self._modules[after - 1].end else None
        )

    def refresh(self, pid: int, thread: int | None = None) -> list[Module]:
        """Reads the layout again, unless the process is gone. Returns the new modules."""
        thread, mappings = read_mapped_paths(pid, thread)
        if not mappings:
            return []
        by_mapping = {}
        self.unreadable = set()
        starts = {(mapping.start, mapping.inode) for mapping, _ in mappings}
        for mapping, path in mappings:
            if _holds_a_files_code(mapping):
                key = mapping.start, mapping.offset, mapping.device, mapping.inode
                if key in self._by_mapping:
                    by_mapping[key] = self._by_mapping[key]
                elif elf := self._files.open(thread, mapping, path):
                    by_mapping[key] = _locate(elf, mapping, starts)
                elif "p" in mapping.permissions and not mapping.path.startswith(_NO_FILES):
                    self.unreadable.add(mapping.path)
        known = set(self._modules)
        self._by_mapping = by_mapping
        self._modules = sorted(filter(None, set(by_mapping.values())), key=attrgetter("start"))
        return [module for module in self._modules if module not in known]


def _holds_a_files_code(mapping: Mapping) -> bool:
    if "x" not in mapping.permissions or mapping.path.startswith(_OUR_OWN):
        return False
    return bool(mapping.inode) or mapping.path == "[vdso]"


def _locate(elf: ElfFile, code: Mapping, starts: set[tuple[int, int]]) -> Module | None:
    if elf.is_elf and not elf.is_x86_64:
        return Module(elf, code.start, code.start, code.end)
    for load in elf.loads:
        first = load.offset & -PAGE
        if load.flags & PF_X and first <= code.offset < load.offset + load.file_size:
            bias = code.start - code.offset + load.offset - load.address
            start = min(segment.address for segment in elf.loads) & -PAGE
            end = max(segment.address + segment.memory_size for segment in elf.loads)
            # V8 maps a part of its code a second time, among memory that is not the file's.
            if (bias + start, code.inode) not in starts:
                return Module(elf, bias, code.start, code.end)
            return Module(elf, bias, bias + start, bias + (end + PAGE - 1 & -PAGE))
    return None
