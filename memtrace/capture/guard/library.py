"""Where the guard's files are."""

from pathlib import Path

from memtrace.errors import MemtraceError

NAME = "memtrace_guard"
SONAME = f"lib{NAME}.so"


def library_path() -> Path:
    path = Path(__file__).resolve().parents[2] / "native" / SONAME
    if not path.exists():
        raise MemtraceError(f"{path} is missing; reinstall memtrace, or run make in its source")
    return path
