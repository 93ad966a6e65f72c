"""Writing output so that a failure never leaves half a file in place of a good one."""

import errno
import os
import re
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from memtrace.errors import MemtraceError

_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


def inherited_descriptor(name: str) -> int | None:
    """Reopening such a name would truncate a redirected file, or fail for another user."""
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", name)
    return int(numbered[1]) if numbered else _STREAMS.get(name)


def write_all(descriptor: int, data: bytes) -> None:
    _require_open(descriptor)
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # the traced program shares the stream, and its O_NONBLOCK
            select.select([], [descriptor], [])


def check_writable(name: str) -> None:
    with explaining_failure(name):
        if (descriptor := inherited_descriptor(name)) is not None:
            _require_open(descriptor)
        elif not _is_stream(name):
            with _draft_for(name):
                pass


def write(name: str, data: bytes) -> None:
    with explaining_failure(name):
        if (descriptor := inherited_descriptor(name)) is not None:
            write_all(descriptor, data)
        elif _is_stream(name):
            Path(name).write_bytes(data)
        else:
            with _draft_for(name) as (descriptor, draft, target):
                write_all(descriptor, data)
                os.fsync(descriptor)  # some file systems report a full disk only here
                draft.replace(target)


def require_distinct(inputs: list[str], outputs: list[str]) -> None:
    taken = {os.path.realpath(name) for name in inputs}
    for name in outputs:
        with explaining_failure(name):
            if inherited_descriptor(name) is not None or _is_stream(name):
                continue
        if (path := os.path.realpath(name)) in taken:
            raise MemtraceError(f"{name} is named twice and would be overwritten; use two files")
        taken.add(path)


@contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        pass  # the reader has seen enough, as `head` does
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "free some space" if full else "choose another path"
        raise MemtraceError(f"cannot write {name}: {error.strerror}; {remedy}") from None


def _require_open(descriptor: int) -> None:
    # If a standard stream was closed at the start, its number may now be some other file.
    if {1: sys.__stdout__, 2: sys.__stderr__}.get(descriptor, True) is None:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    os.fstat(descriptor)


def _is_stream(name: str) -> bool:
    try:
        mode = Path(name).stat().st_mode
    except FileNotFoundError:
        mode = stat.S_IFREG
    if stat.S_ISDIR(mode) or name.endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    return not stat.S_ISREG(mode)


@contextmanager
def _draft_for(name: str) -> Iterator[tuple[int, Path, Path]]:
    """A new file beside the target, with the target's permissions, gone unless it is renamed."""
    target = Path(name)
    if target.is_symlink():
        target = target.resolve()
    mode = None
    with suppress(FileNotFoundError):
        os.close(os.open(target, os.O_WRONLY | os.O_NONBLOCK))  # a read-only file stays as it is
        mode = stat.S_IMODE(target.stat().st_mode)
    draft = target.with_name(f".memtrace-{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666)
    try:
        yield descriptor, draft, target
    finally:
        draft.unlink(missing_ok=True)
        os.close(descriptor)
