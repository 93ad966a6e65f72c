"""Gives every run the same standard input."""

import os
import select
import stat
from contextlib import suppress
from pathlib import Path

from memtrace.tracer.uninit.recordings import CHUNK, Recording

_STDIN = 0


class Input:
    """A file is rewound. A stream is recorded, and read only as fast as the program takes it."""

    def __init__(self, folder: Path) -> None:
        status = os.fstat(_STDIN)
        is_device = (
            stat.S_ISCHR(status.st_mode) and status.st_rdev != Path(os.devnull).stat().st_rdev
        )
        is_pipe = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
        self.is_stream = is_device or is_pipe
        self._is_terminal = os.isatty(_STDIN)
        self._start = self._first_end = self._position()
        self._recording = Recording("standard input", folder)
        self._has_ended = False
        self._may_read = True
        self._fed = 0
        self._pipe: int | None = None

    @property
    def descriptors(self) -> list[int]:
        return [] if self._pipe is None else [self._pipe]

    def begin(self, pipe: int | None) -> None:
        """`pipe` leads to the program, if this is a stream. It is closed here."""
        self._pipe, self._fed = pipe, 0
        self._seek(self._start)
        if pipe is not None:
            os.set_blocking(pipe, False)
            self._feed()

    def end(self, was_first: bool) -> None:
        """Leaves a file as the first run did."""
        self._close_pipe()
        if was_first:
            self._first_end = self._position()
            self._may_read = not self._is_terminal  # later runs are unseen, so nobody would type
        self._seek(self._first_end)

    def awaited(self) -> tuple[int, int] | None:
        """The descriptor and event on which to call `serve`."""
        if self._pipe is None:
            return None
        if self._fed < self._recording.length:
            return self._pipe, select.POLLOUT
        return (_STDIN, select.POLLIN) if self._may_read and not self._is_in_background() else None

    def serve(self) -> None:
        if self._fed == self._recording.length:
            try:
                data = os.read(_STDIN, CHUNK)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._recording.add(data)
            self._has_ended = not data
        self._feed()

    def _feed(self) -> None:
        assert self._pipe is not None
        try:
            self._fed += os.write(self._pipe, self._recording.read(self._fed))
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._close_pipe()
        if self._has_ended and self._fed == self._recording.length:
            self._close_pipe()

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
        self._pipe = None

    def _is_in_background(self) -> bool:
        """Reading the terminal would then stop a job whose program may want no input."""
        with suppress(OSError):
            return self._is_terminal and os.tcgetpgrp(_STDIN) != os.getpgrp()
        return False

    def _position(self) -> int | None:
        with suppress(OSError):
            return None if self.is_stream else os.lseek(_STDIN, 0, os.SEEK_CUR)
        return None

    def _seek(self, position: int | None) -> None:
        if position is not None:
            os.lseek(_STDIN, position, os.SEEK_SET)
