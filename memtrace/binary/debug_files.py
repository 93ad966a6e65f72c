"""Finds the file that holds a program's or library's debug information."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from memtrace.binary.debuginfod import Debuginfod
from memtrace.binary.elf import LARGEST_TABLE, ElfFile
from memtrace.binary.paths import open_below, reopen_regular

SYSTEM_ROOT = "/usr/lib/debug"


def has_dwarf(elf: ElfFile) -> bool:
    return bool(elf.section(".debug_info") or elf.section(".zdebug_info"))


class DebugFiles:
    def __init__(self, roots: Sequence[str], servers: bool = True) -> None:
        self._roots = [*roots, SYSTEM_ROOT]
        self._servers = Debuginfod() if servers else None

    def find(self, elf: ElfFile) -> ElfFile:
        """`elf` itself if it needs no other file, or has none."""
        if has_dwarf(elf):
            return elf
        name, rest = _link(elf, ".gnu_debuglink")
        linked = self._by_name(elf, name) if name and "/" not in name else ()
        if elf.build_id:
            return self._with_build_id(elf, elf.build_id, linked) or elf
        checksum = int.from_bytes(rest[-4:], "little")
        return next((file for file in linked if _checksum(file) == checksum), elf)

    def find_shared(self, debug: ElfFile) -> ElfFile | None:
        """The file into which dwz moved what several debug files have in common."""
        name, build_id = _link(debug, ".gnu_debugaltlink")
        if not name or not 2 <= len(build_id) <= 64:
            return None
        named = _in_target(debug, str(PurePosixPath(debug.path).parent / name))
        return self._with_build_id(debug, build_id.hex(), named)

    def _with_build_id(
        self, elf: ElfFile, build_id: str, named: Iterable[ElfFile]
    ) -> ElfFile | None:
        name = f".build-id/{build_id[:2]}/{build_id[2:]}.debug"
        for files in (named, self._in_roots(elf, name)):
            for file in files:
                if file.build_id == build_id:
                    return file
        return self._servers.fetch(build_id) if self._servers else None

    def _by_name(self, elf: ElfFile, name: str) -> Iterator[ElfFile]:
        folder = PurePosixPath(elf.path).parent
        for path in (folder / name, folder / ".debug" / name):
            # The link may name the stripped file itself.
            yield from filter(_has_symbols, _in_target(elf, str(path)))
        for root in self._roots:
            yield from _in_target(elf, f"{root}/{folder}/{name}")

    def _in_roots(self, elf: ElfFile, name: str) -> Iterator[ElfFile]:
        if elf.root:
            yield from _in_target(elf, f"{SYSTEM_ROOT}/{name}")
        for root in self._roots:
            # These folders are the user's choice, and some distributions fill them with links.
            with suppress(OSError):
                yield ElfFile(
                    reopen_regular(os.open(f"{root}/{name}", os.O_PATH)), f"{root}/{name}"
                )


def _has_symbols(file: ElfFile) -> bool:
    return has_dwarf(file) or (bool(file.section(".symtab")) and not file.section(".text"))


def _in_target(elf: ElfFile, path: str) -> Iterator[ElfFile]:
    for root in [elf.root.path, "/"] if elf.root else ["/"]:
        with suppress(OSError):
            yield ElfFile(open_below(root, os.fsencode(path)), path, elf.root)


def _link(elf: ElfFile, section: str) -> tuple[str, bytes]:
    name, _, rest = elf.contents(elf.section(section)).partition(b"\0")
    return os.fsdecode(name), rest


def _checksum(file: ElfFile) -> int:
    checksum = 0
    for offset in range(0, 8 * LARGEST_TABLE, 1 << 20):
        if not (chunk := file.bytes_at(offset, 1 << 20)):
            break
        checksum = zlib.crc32(chunk, checksum)
    return checksum
