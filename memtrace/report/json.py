"""The saved report: writing it, and reading one that may be damaged."""

import codecs
from pathlib import Path

import msgspec

from memtrace.errors import MemtraceError
from memtrace.report.model import FORMAT, Report

LARGEST_REPORT = 2 << 30


class _Header(msgspec.Struct):
    format: int


def render(report: Report) -> bytes:
    return msgspec.json.encode(report) + b"\n"


def load(path: Path) -> Report:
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
        raise MemtraceError(
            f"{path} is damaged or is no memtrace report ({error}); save a new one with --json"
        ) from None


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
