"""Opens files whose names come from the target, which may have planted anything there."""

import os
import stat
import weakref


class Root:
    """A process's root folder, held open so that it can still be searched after the exit."""

    def __init__(self, descriptor: int) -> None:
        self.path = f"/proc/self/fd/{descriptor}"
        weakref.finalize(self, os.close, descriptor).atexit = False


def reopen_regular(handle: int) -> int:
    """Swaps an O_PATH descriptor for a readable one. Opening a device or FIFO has side effects."""
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError("not a regular file")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def open_below(root: str, path: bytes) -> int:
    """Opens the regular file at `path` below the folder `root`, following no link in `path`."""
    handle = os.open(root, os.O_PATH | os.O_DIRECTORY)
    for name in os.path.normpath(b"/" + path).split(b"/"):
        if name:
            folder = handle
            try:
                handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            finally:
                os.close(folder)
    return reopen_regular(handle)
