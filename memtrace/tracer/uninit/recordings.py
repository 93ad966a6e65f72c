"""What the first run read and wrote, kept on disk, and how a later run's output differs."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from memtrace.analysis.bisect_sites import Divergence
from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.report.wording import size

CHUNK = 1 << 16
LARGEST_RECORDING = 8 << 30
_SHOWN_BEFORE, _SHOWN_AFTER = 32, 40


class Recording:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.length = 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._most = min(LARGEST_RECORDING, shutil.disk_usage(folder).free // 2)

    def add(self, data: bytes) -> None:
        self.length += len(data)
        if self.length > self._most:
            full = self._most < LARGEST_RECORDING
            raise MemtraceError(
                f"{self.name} is longer than {size(self._most)}, too long to keep; "
                + ("set TMPDIR to a folder with more room" if full else "use a smaller input")
            )
        self._file.write(data)
        self._file.flush()

    def read(self, start: int, count: int = CHUNK) -> bytes:
        return os.pread(self._file.fileno(), count, start)

    def chunks(self, end: int) -> Iterator[bytes]:
        return (self.read(start, min(CHUNK, end - start)) for start in range(0, end, CHUNK))


class Comparison:
    """Takes a run's output piece by piece, and keeps only a few bytes of it."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._agreed = 0
        self._differing = b""

    def add(self, data: bytes) -> None:
        if not self._differing:
            expected = self._recording.read(self._agreed, len(data))
            agreed = len(data)
            if data != expected:
                agreed = len(os.path.commonprefix([data, expected]))  # noqa: RUF071
            self._agreed += agreed
            data = data[agreed:]
        self._differing += data[: _SHOWN_AFTER + 1 - len(self._differing)]

    def divergence(self) -> Divergence | None:
        recording, at = self._recording, self._agreed
        if not self._differing and at == recording.length:
            return None
        shown = min(at, _SHOWN_BEFORE + 1)
        before = recording.read(at - shown, shown).rpartition(b"\n")[2]
        line = 1 + sum(chunk.count(b"\n") for chunk in recording.chunks(at))
        return Divergence(
            recording.name,
            _excerpt(before, recording.read(at, _SHOWN_AFTER + 1)),
            _excerpt(before, self._differing),
            f"line {line:,} (offset {at:,})",
        )


def _excerpt(before: bytes, after: bytes) -> str:
    """The part of one line around a difference."""
    rest = after.partition(b"\n")[0] or after[:1]
    return (
        "..." * (len(before) > _SHOWN_BEFORE)
        + procfs.text(before[-_SHOWN_BEFORE:] + rest[:_SHOWN_AFTER])
        + ("..." * (len(rest) > _SHOWN_AFTER) if rest else "(the end)")
    )
