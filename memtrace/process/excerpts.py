"""Source lines for the report. The target names the files, so no name is trusted."""

from __future__ import annotations

import os
import re
import stat
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from memtrace.report.wording import clipped

if TYPE_CHECKING:
    from memtrace.process.user import User
    from memtrace.report.model import Report

CONTEXT_LINES = 2
LARGEST_SOURCE = 16 << 20
LONGEST_LINE = 200


class _Reader(NamedTuple):
    user: User | None
    root: int | None  # a descriptor keeps an attached process's root after it is gone


class Sources:
    def __init__(self) -> None:
        self._readers: dict[object, _Reader | None] = {}

    def restrict(self, pid: int, user: User) -> None:
        try:
            root = os.open(f"/proc/{pid}/root", os.O_PATH | os.O_DIRECTORY)
        except OSError:
            self._readers[None] = None
            return
        identity = (user.uid, user.gid, tuple(user.groups), os.fstat(root)[1:3])
        if identity in self._readers:
            os.close(root)
        else:
            self._readers[identity] = _Reader(user, root)

    def add_to(self, report: Report, user: User | None) -> Report:
        from msgspec.structs import replace

        readers = list(self._readers.values()) or [_Reader(user, None)]
        excerpts = dict(report.excerpts)
        for file, numbers in _wanted_lines(report).items():
            path = _unescaped(os.path.normpath(Path(report.directory, file)))
            texts = {reader and _read(path, reader) for reader in readers}
            if len(texts) == 1 and (text := texts.pop()):
                excerpts[file] = _excerpt(text, numbers)
        return replace(report, excerpts=excerpts, repository=_repository(report.directory))


def _wanted_lines(report: Report) -> dict[str, set[int]]:
    from memtrace.report.frames import stacks_of, telling_lines

    wanted = defaultdict(set)
    for finding in report.findings:
        for stack in (*stacks_of(finding), *(each.stack for each in finding.dependents)):
            for frame in telling_lines(stack):
                if frame.file and frame.line:
                    wanted[frame.file].add(frame.line)
    return wanted


def _unescaped(path: str) -> str:
    """A report spells out the bytes of a name that are not UTF-8."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: os.fsdecode(bytes.fromhex(byte[1])), path)


def _excerpt(text: bytes, numbers: set[int]) -> dict[int, str]:
    lines = text.splitlines()
    near = {n + step for n in numbers for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    return {
        n: clipped(lines[n - 1].decode("utf-8-sig", "backslashreplace").rstrip(), LONGEST_LINE)
        for n in sorted(near)
        if 0 < n <= len(lines)
    }


def _read(path: str, reader: _Reader) -> bytes | None:
    # Root follows no link: one may lead out of the target's root, or into our own /proc/self.
    flags = os.O_PATH | (os.O_NOFOLLOW if os.geteuid() == 0 else 0)
    with suppress(OSError, ValueError), ExitStack() as stack:
        if reader.user:
            stack.enter_context(reader.user.acting())
        if (place := reader.root) is None:
            stack.callback(os.close, place := os.open("/", flags))
        for part in Path(path).parts[1:]:
            stack.callback(os.close, place := os.open(part, flags, dir_fd=place))
        # Judged before it is opened, since opening a device or a pipe has effects.
        status = os.fstat(place)
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= LARGEST_SOURCE:
            with Path(f"/proc/self/fd/{place}").open("rb") as file:
                return file.read(status.st_size)
    return None


def _repository(directory: str) -> str:
    folders = (Path(directory), *Path(directory).parents)
    return next((str(folder) for folder in folders if os.path.lexists(folder / ".git")), directory)
