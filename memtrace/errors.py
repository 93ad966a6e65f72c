"""Failures that end memtrace with one line of text, and the exit statuses."""

EXIT_FINDINGS = 23
EXIT_INCOMPLETE = 24
EXIT_FAILED = 125
EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127


class MemtraceError(Exception):
    """The message names the cause and the remedy."""

    def __init__(self, message: str, status: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.status = status
