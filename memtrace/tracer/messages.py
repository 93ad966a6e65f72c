"""The stream that memtrace talks on. Trouble with it never disturbs the tracing."""

import os
from collections.abc import Callable
from contextlib import suppress

from memtrace.report import files
from memtrace.report.wording import printable


class Messages:
    def __init__(self, descriptor: int = 2) -> None:
        self.descriptor = descriptor
        # While a live view is on the terminal, it prints our text above itself.
        self.print_above: Callable[[str], None] | None = None

    def open_log(self, name: str) -> None:
        descriptor = files.inherited_descriptor(name)
        if descriptor is None:
            with files.explaining_failure(name):
                descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self.descriptor = descriptor

    @property
    def terminal(self) -> bool:
        return os.isatty(self.descriptor) and os.environ.get("TERM") != "dumb"

    @property
    def colour(self) -> bool:
        return self.terminal and not os.environ.get("NO_COLOR")

    def say(self, text: str) -> None:
        self.write(f"memtrace: {printable(text)}\n")

    def write(self, text: str) -> None:
        with suppress(OSError):
            if self.print_above:
                self.print_above(text)
            else:
                files.write_all(self.descriptor, text.encode())
