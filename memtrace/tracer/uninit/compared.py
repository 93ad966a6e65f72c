"""A file named by --compare. Every run finds it as the first did, and the first run's result stays.

Nothing is overwritten or removed before there is a copy of it.
"""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap, zip_longest
from operator import eq
from pathlib import Path
from typing import BinaryIO, NamedTuple

from memtrace.analysis.bisect_sites import Divergence
from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.user import User
from memtrace.tracer.uninit.recordings import CHUNK, Comparison, Recording

_ABSENT, _PRESENT = "(no such file)", "(a file)"


class _Copy(NamedTuple):
    file: BinaryIO
    status: os.stat_result


class ComparedFile:
    def __init__(self, name: str, user: User, folder: Path) -> None:
        self.name = procfs.text(os.fsencode(name))
        self._user = user
        self._folder = folder
        self._path = Path(os.path.realpath(name))
        self._recording = Recording(self.name, folder)
        self._original = self._copy("before")
        self._result: _Copy | None = None
        self._is_disturbed = False
        if self._original and any(
            os.path.samestat(self._original.status, os.fstat(stream)) for stream in (1, 2)
        ):
            raise MemtraceError(f"{name} is memtrace's own output; leave out --compare for it")

    @property
    def was_never_there(self) -> bool:
        return self._result is None

    @property
    def was_left_alone(self) -> bool:
        original, result = self._original, self._result
        return bool(original and result and original.status.st_ctime == result.status.st_ctime)

    def keep_result(self) -> None:
        """After the first run."""
        self._result = self._copy("after")
        for chunk in _chunks(self._result.file) if self._result else ():
            self._recording.add(chunk)

    def reset(self) -> None:
        """Before a later run."""
        self._is_disturbed = True
        self._put(self._original)

    def divergence(self) -> Divergence | None:
        with self._opened() as file:
            if not (file and self._result):
                first, second = (_PRESENT if each else _ABSENT for each in (self._result, file))
                return None if first == second else Divergence(self.name, first, second)
            comparison = Comparison(self._recording)
            for chunk in _chunks(file):
                comparison.add(chunk)
        return comparison.divergence()

    def restore(self) -> None:
        """At the end, however it comes."""
        if self._is_disturbed:
            self._put(self._result)

    @contextmanager
    def _as_user(self) -> Iterator[None]:
        try:
            with self._user.acting():
                yield
        except OSError as error:
            raise MemtraceError(
                f"cannot compare {self.name}: {error.strerror}; "
                "--compare takes a regular file that may be read and replaced"
            ) from None

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO | None]:
        with self._as_user():
            if not self._status():
                yield None
                return
            with self._open(os.O_RDONLY, "rb") as file:
                yield file

    def _status(self) -> os.stat_result | None:
        with suppress(FileNotFoundError):
            status = self._path.lstat()
            if not stat.S_ISREG(status.st_mode):
                raise OSError(0, "it is a folder, a link or a device")
            return status
        return None

    def _open(self, flags: int, mode: str) -> BinaryIO:
        descriptor = os.open(self._path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        return os.fdopen(descriptor, mode)  # type: ignore[return-value]

    def _copy(self, moment: str) -> _Copy | None:
        """It has a name, so that it is still there if memtrace is killed."""
        prefix = f"{self._path.name[:40]}.{moment}."
        descriptor, name = tempfile.mkstemp(prefix=prefix, dir=self._folder)
        copy = os.fdopen(descriptor, "r+b")
        with self._opened() as file:
            if file:
                shutil.copyfileobj(file, copy)
                copy.flush()
                return _Copy(copy, os.fstat(file.fileno()))
        copy.close()
        Path(name).unlink()
        return None

    def _holds(self, copy: _Copy) -> bool:
        with self._opened() as file:
            if not file:
                return False
            now = os.fstat(file.fileno())
            if (now.st_mode, now.st_mtime_ns) != (copy.status.st_mode, copy.status.st_mtime_ns):
                return False
            return all(starmap(eq, zip_longest(_chunks(file), _chunks(copy.file))))

    def _put(self, copy: _Copy | None) -> None:
        if copy and self._holds(copy):
            return
        with self._as_user():
            now = self._status()
            # Any other file than the one that was copied may be a link to other data.
            in_place = now and copy and os.path.samestat(now, copy.status)
            if now and not (in_place and now.st_mode & stat.S_IWUSR):
                self._path.unlink()
            if not copy:
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._open(os.O_WRONLY | os.O_CREAT, "wb") as file:
                file.writelines(_chunks(copy.file))
                file.truncate()
                _copy_attributes(copy.status, file.fileno())


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, CHUNK), b"")


def _copy_attributes(status: os.stat_result, descriptor: int) -> None:
    with suppress(PermissionError):  # the file or its group may be another user's
        os.fchown(descriptor, status.st_uid, status.st_gid)
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
        os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
