"""The memory of a traced process, read without making any of it resident."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from memtrace.process import procfs
from memtrace.process.mappings import Mapping
from memtrace.process.x86_64 import PAGE

Words = NDArray[np.uint64]

_CHUNK = 256 * 1024  # stays in the cache between the read and the search
_PAGEMAP_STRIDE = 256 << 20
_PRESENT, _SWAPPED, _FILE_OR_SHARED, _GUARD = (np.uint64(1 << bit) for bit in (63, 62, 61, 58))
_SHARED_MEMORY = ("/dev/zero", "/dev/shm/", "/memfd:", "/SYSV", "[anon_shmem:")
_DEVICES = ("/dev/", "/sys/", "anon_inode:", "socket:", "[vvar", "[vsyscall", "[uprobes")


class Memory:
    """Bound to one address space: after exec or exit, reads give nothing, never another's data."""

    def __init__(self, pid: int, lent: int | None = None) -> None:
        """Raises OSError if the process is gone or may not be read.

        `lent` is /proc/self/mem as the process itself opened it, which Yama never forbids.
        """
        self._pid = pid
        thread = procfs.live_thread(pid) or pid
        self._memory = os.open(f"/proc/{thread}/mem", os.O_RDWR) if lent is None else os.dup(lent)
        self._pagemap = os.open(f"/proc/{thread}/pagemap", os.O_RDONLY)

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)
            os.close(self._pagemap)
            self._memory = self._pagemap = -1

    def read(self, address: int, size: int) -> bytes:
        """Shorter than `size` where the memory ends."""
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def word(self, address: int) -> int | None:
        data = self.read(address, 8)
        return int.from_bytes(data, "little") if len(data) == 8 else None

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._memory, data, address) != len(data):
            raise ProcessLookupError

    def resident_words(self, start: int, end: int) -> Words:
        """The words of a small page-aligned range; zeros where a page holds no data."""
        words = np.zeros((end - start) // 8, np.uint64)
        for address, chunk in self._chunks(self._runs(start, end, shared=False), self._memory, 0):
            words[(address - start) // 8 :][: len(chunk)] = chunk
        return words

    def data(self, mappings: list[Mapping]) -> Iterator[tuple[int, Words]]:
        """All that the process may have written, in address order. Chunks share one buffer.

        Raises ProcessLookupError if the address space ends meanwhile.
        """
        empty = self._large_and_empty(mappings)
        for mapping in mappings:
            shared = mapping.permissions[3] == "s"
            if mapping.path.startswith(_SHARED_MEMORY) and shared:
                yield from self._shared_memory(mapping)
            elif mapping.path.startswith(_DEVICES) and not mapping.path.startswith(_SHARED_MEMORY):
                continue
            elif mapping.start not in empty and _may_be_written(mapping):
                yield from self._chunks(self._runs(*mapping[:2], shared), self._memory, 0)
        if not os.pread(self._pagemap, 8, 0):
            raise ProcessLookupError

    def _large_and_empty(self, mappings: list[Mapping]) -> set[int]:
        """Runtimes reserve terabytes, whose page map would take seconds to read."""
        if all(mapping.end - mapping.start < 4 * _PAGEMAP_STRIDE for mapping in mappings):
            return set()
        smaps = procfs.read(procfs.live_thread(self._pid) or self._pid, "smaps")
        entry = rb"^(\w+)-(\w+) .*?^Rss: +(\d+).*?^Private_Hugetlb: +(\d+).*?^Swap: +(\d+)"
        return {
            int(start, 16)
            for start, end, *sizes in re.findall(entry, smaps, re.MULTILINE | re.DOTALL)
            if int(end, 16) - int(start, 16) >= _PAGEMAP_STRIDE and not any(map(int, sizes))
        }

    def _runs(self, start: int, end: int, shared: bool) -> Iterator[tuple[int, int]]:
        for base in range(start, end, _PAGEMAP_STRIDE):
            pages = min(_PAGEMAP_STRIDE, end - base) // PAGE
            entries = np.frombuffer(os.pread(self._pagemap, 8 * pages, base // PAGE * 8), np.uint64)
            # A page of a private mapping that still belongs to its file was never written.
            unwanted = _GUARD if shared else _GUARD | _FILE_OR_SHARED
            holds_data = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & unwanted == 0)
            edges = np.flatnonzero(np.diff(holds_data, prepend=False, append=False))
            bounds = (edges * PAGE + base).tolist()
            yield from zip(bounds[::2], bounds[1::2], strict=True)

    def _shared_memory(self, mapping: Mapping) -> Iterator[tuple[int, Words]]:
        """Its file holds pages that this process has not touched yet, as after a fork."""
        thread = procfs.live_thread(self._pid)
        try:
            file = os.open(
                f"/proc/{thread}/map_files/{mapping.start:x}-{mapping.end:x}", os.O_RDONLY
            )
        except OSError:
            yield from self._chunks(self._runs(*mapping[:2], shared=True), self._memory, 0)
            return
        try:
            shift = mapping.start - mapping.offset
            runs = _data_in_file(file, mapping.offset, mapping.end - shift)
            yield from self._chunks(((a + shift, b + shift) for a, b in runs), file, shift)
        finally:
            os.close(file)

    @staticmethod
    def _chunks(
        runs: Iterator[tuple[int, int]], file: int, shift: int
    ) -> Iterator[tuple[int, Words]]:
        buffer = np.empty(_CHUNK // 8, np.uint64)
        for address, end in runs:
            while address < end:
                size = 0
                with suppress(OSError):  # unmapped since, or a device's page
                    size = os.preadv(file, [buffer[: (end - address) // 8].data], address - shift)
                if size:
                    yield address, buffer[: size // 8]
                address += -(-size // PAGE) * PAGE or PAGE


def _may_be_written(mapping: Mapping) -> bool:
    """Private data may have been made read-only after it was written."""
    is_file_code = "x" in mapping.permissions and mapping.inode
    return "w" in mapping.permissions or ("p" in mapping.permissions and not is_file_code)


def _data_in_file(file: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    with suppress(OSError):  # no more data
        while (start := os.lseek(file, start, os.SEEK_DATA)) < end:
            hole = os.lseek(file, start, os.SEEK_HOLE)
            yield start, min(hole, end)
            start = hole
