"""memtrace's folder in the user's cache."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def cache_folder() -> Path:
    """Raises OSError unless the folder is ours: under `sudo -E`, HOME is someone else's."""
    home = os.path.expanduser("~")  # noqa: PTH111  (Path.home raises for an unknown user)
    base = Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache")
    folder = base / "memtrace"
    if not base.is_absolute():
        raise FileNotFoundError(base)
    for path in (base if base.exists() else base.parent, folder):
        if path is folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        status = path.lstat() if path is folder else path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o002:
            raise PermissionError(path)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole."""
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
