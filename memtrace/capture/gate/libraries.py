"""The libraries of a process as they were when an event was written, not when it is read.

The target does not wait for memtrace, so a library may be gone before its stacks are seen.
"""

import os
from contextlib import suppress
from pathlib import Path

from memtrace.binary.elf import PT_DYNAMIC, ElfFile
from memtrace.binary.paths import open_below
from memtrace.capture.image import Image
from memtrace.capture.stacks import Location
from memtrace.process import procfs
from memtrace.process.modules import Module


class Libraries:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._modules = list(image.modules)
        self._files = {_identity(m.elf.descriptor): m.elf for m in self._modules}
        self._locations: dict[int, Location] = {}

    def locate(self, return_address: int) -> Location:
        if return_address not in self._locations:
            call = return_address - 1
            module = next((m for m in self._modules if m.start <= call < m.end), None)
            self._locations[return_address] = (
                Location(module.elf, call - module.bias)
                if module
                else self._image.locate(return_address)
            )
        return self._locations[return_address]

    def add(self, bias: int, dynamic: int, path: bytes) -> None:
        """Takes the loader's word that it has loaded a library, if the file fits."""
        for elf in (self._open(path), self._mapped_at(dynamic)):
            segment = elf and elf.segment(PT_DYNAMIC)
            if elf and segment and elf.loads and bias + segment.address == dynamic:
                start = bias + elf.loads[0].address
                end = bias + elf.loads[-1].address + elf.loads[-1].memory_size
                others = [m for m in self._modules if m.end <= start or end <= m.start]
                self._modules = [*others, Module(elf, bias, start, end)]
                self._locations.clear()
                return

    def _mapped_at(self, address: int) -> ElfFile | None:
        if not self._image.modules.find(address):
            self._image.refresh_modules()
        module = self._image.modules.find(address)
        if not module:
            return None
        return self._files.setdefault(_identity(module.elf.descriptor), module.elf)

    def _open(self, path: bytes) -> ElfFile | None:
        folder = f"/proc/{procfs.live_thread(self._image.pid)}"
        with suppress(OSError, ValueError):
            path = os.path.join(os.fsencode(Path(folder, "cwd").readlink()), path)  # noqa: PTH118
            descriptor = open_below(f"{folder}/root", path)
            if (identity := _identity(descriptor)) in self._files:
                os.close(descriptor)
            else:
                program = self._image.executable
                root = program.elf.root if program else None
                self._files[identity] = ElfFile(descriptor, procfs.text(path), root)
            return self._files[identity]
        return None


def _identity(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_mtime_ns
