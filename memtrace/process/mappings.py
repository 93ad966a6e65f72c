"""A process's memory mappings, from /proc."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str  # such as "r-xp"
    offset: int
    device: int  # as in st_dev
    inode: int
    path: str  # for display: undecodable bytes are backslash escapes


def read_mappings(pid: int, thread: int | None = None) -> list[Mapping]:
    """In address order. Empty once the process is gone."""
    return [mapping for mapping, _ in read_mapped_paths(pid, thread)[1]]


def read_mapped_paths(pid: int, thread: int | None) -> tuple[int, list[tuple[Mapping, bytes]]]:
    """A live thread, and the mappings read through it, each with its path's exact bytes."""
    for candidate in _threads(pid, thread):
        try:
            text = Path(f"/proc/{pid}/task/{candidate}/maps").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            continue
        if text:
            return candidate, [_parse(line) for line in text.split(b"\n") if line]
    return pid, []


def _threads(pid: int, preferred: int | None) -> Iterator[int]:
    yield preferred or pid
    # A thread that has exited shows no mappings, and the main one stays listed till the end.
    try:
        yield from [int(entry.name) for entry in Path(f"/proc/{pid}/task").iterdir()]
    except (FileNotFoundError, ProcessLookupError):
        return


def _parse(line: bytes) -> tuple[Mapping, bytes]:
    span, permissions, offset, device, inode, *rest = line.split(None, 5)
    start, _, end = span.partition(b"-")
    major, _, minor = device.partition(b":")
    path = rest[0] if rest else b""
    mapping = Mapping(
        int(start, 16),
        int(end, 16),
        permissions.decode(),
        int(offset, 16),
        os.makedev(int(major, 16), int(minor, 16)),
        int(inode),
        path.decode(errors="backslashreplace"),
    )
    return mapping, path.replace(b"\\012", b"\n")
