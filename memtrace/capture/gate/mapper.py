"""Maps files and memory into the target, in earnest or as a rehearsal. This runs in the keeper."""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from memtrace.capture.gate import seccomp
from memtrace.capture.gate.remote import MEMFD_FLAGS, Remote
from memtrace.capture.ring.layout import SIZE_SEALS
from memtrace.process.x86_64 import Syscall

ANYWHERE, REPLACING, BESIDE_OTHERS = 0, 0x10, 0x100000  # MAP_FIXED, MAP_FIXED_NOREPLACE
ANY_ADDRESS = 0x7F0000000000

_CODE, _DATA, _NO_ACCESS = mmap.PROT_READ | mmap.PROT_EXEC, mmap.PROT_READ | mmap.PROT_WRITE, 0
_MAP_NORESERVE = 0x4000
_MAP_STACK = 0x20000  # which also keeps huge pages out
_MREMAP_TO_FIXED = 3
_MADV_WIPEONFORK = 18

_lent: list[int] = []  # descriptors that memtrace opens through /proc after a call


class Rehearsal:
    """Stands in for the thread, so that a refusal comes before any change."""

    def __init__(self, filters: tuple[bytes, ...], ip: int) -> None:
        self._filters, self._ip = filters, ip
        self.call(Syscall.CLOSE, -1)
        self.call(Syscall.RT_SIGPROCMASK, 2, ANY_ADDRESS, 0, 8)

    def call(self, number: Syscall, *arguments: int) -> int:
        seccomp.require_allowed(self._filters, number, *arguments, ip=self._ip)
        return ANY_ADDRESS

    @contextmanager
    def memfd(self, name: str) -> Iterator[tuple[int, int]]:
        self.call(Syscall.MEMFD_CREATE, ANY_ADDRESS, MEMFD_FLAGS)
        yield 3, os.memfd_create(name, MEMFD_FLAGS)
        self.call(Syscall.CLOSE, 3)


class Mapper:
    def __init__(self, remote: Remote | Rehearsal, locks_memory: bool) -> None:
        self._remote, self._locks_memory = remote, locks_memory
        while _lent:
            os.close(_lent.pop())

    @property
    def last_file(self) -> str:
        """A path that is good until the next Mapper is made."""
        return f"/proc/{os.getpid()}/fd/{_lent[-1]}"

    def map_code(self, name: str, code: bytes, address: int, size: int, where: int) -> int:
        with self._remote.memfd(name) as (theirs, ours):
            _lent.append(ours)
            os.write(ours, code)
            fcntl.fcntl(ours, fcntl.F_ADD_SEALS, SIZE_SEALS | fcntl.F_SEAL_WRITE)
            flags = mmap.MAP_PRIVATE | where
            return self._remote.call(Syscall.MMAP, address, size, _CODE, flags, theirs, 0)

    def map_shared(self, name: str, file_size: int, address: int, size: int) -> None:
        with self._remote.memfd(name) as (theirs, ours):
            _lent.append(ours)
            os.ftruncate(ours, file_size)
            fcntl.fcntl(ours, fcntl.F_ADD_SEALS, SIZE_SEALS)
            self._replace_with_data(address, size, mmap.MAP_SHARED, theirs)

    def map_zeros(self, address: int, size: int, wiped_on_fork: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_STACK
        self._replace_with_data(address, size, flags, -1)
        self._remote.call(Syscall.MADVISE, address, wiped_on_fork, _MADV_WIPEONFORK)

    def _replace_with_data(self, address: int, size: int, flags: int, file: int) -> None:
        call = self._remote.call
        if not self._locks_memory:
            call(Syscall.MMAP, address, size, _DATA, flags | REPLACING, file, 0)
            return
        # After mlockall, all of an accessible mapping becomes resident. It is unlocked elsewhere,
        # because calls in flight may need the old gate's state at any time.
        aside = call(Syscall.MMAP, 0, size, _NO_ACCESS, flags, file, 0)
        call(Syscall.MUNLOCK, aside, size)
        call(Syscall.MPROTECT, aside, size, _DATA)
        call(Syscall.MREMAP, aside, size, size, _MREMAP_TO_FIXED, address)
