"""The saved report: writing it, and reading one that may be damaged."""

import codecs
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from memtrace.errors import MemtraceError
from memtrace.report.model import FORMAT, Report
from memtrace.report.wording import clipped

LARGEST_REPORT = 2 << 30


class _Header(msgspec.Struct):
    format: int


def render(report: Report) -> bytes:
    return msgspec.json.encode(report) + b"\n"


def load(path: Path) -> Report:
    """For short-lived commands: it turns off the cycle collector, which would only take time."""
    gc.disable()
    data = _read(path)
    try:
        version = msgspec.json.decode(data, type=_Header).format
        if version > FORMAT:
            raise MemtraceError(
                f"{path} has report format {version}, and this memtrace reads up to {FORMAT}; "
                "upgrade memtrace"
            )
        return msgspec.json.decode(data, type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(path, error) from None


@contextmanager
def refusing_absurd_numbers(*paths: Path) -> Iterator[None]:
    """JSON's integers have no bound, so such damage shows only when they are used."""
    try:
        yield
    except (OverflowError, ValueError) as error:
        raise _damaged(" or ".join(map(str, paths)), error) from None


def _damaged(name: object, error: Exception) -> MemtraceError:
    reason = clipped(str(error), 200)
    return MemtraceError(
        f"{name} is damaged or is no memtrace report ({reason}); save a new one with --json"
    )


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(4096).removeprefix(codecs.BOM_UTF8)
            if not start.lstrip().startswith(b"{"):
                problem = "is not JSON" if start.strip() else "is empty"
                raise MemtraceError(f"{path} {problem}; give a report that --json saved")
            if path.stat().st_size <= LARGEST_REPORT:
                data = start + file.read(LARGEST_REPORT)
                if len(data) <= LARGEST_REPORT:
                    return data
    except OSError as error:
        raise MemtraceError(
            f"cannot read {path}: {error.strerror}; give a report that --json saved"
        ) from None
    raise MemtraceError(f"{path} is over the 2 GiB limit for a report; trace fewer processes")
