"""Runs C parsers on the target's data in a child, so that a crash or a hang costs only answers."""

import faulthandler
import gc
import marshal
import os
import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

SECONDS_PER_ANSWER = 20
_MOST_CRASHES = 3
_EXTRA_MEMORY = 4 << 30

Question = TypeVar("Question")
Answer = TypeVar("Answer")


def isolated_map(
    answer: Callable[[Question], Answer], questions: Sequence[Question], keep: Sequence[int] = ()
) -> list[Answer | None]:
    """Like map, with None where there was no answer. Answers are plain data, as marshal takes.

    The child has only the descriptors in `keep`, and can open no other.
    """
    answers: list[Answer | None] = []
    with suppress(OSError):  # no process or descriptor to spare
        for _ in range(_MOST_CRASHES):
            if len(answers) >= len(questions):
                break
            more, hung = _ask_child(answer, questions[len(answers) :], keep)
            answers += [*more, None]  # skips the question at which the child died
            if hung:
                break
    return (answers + [None] * len(questions))[: len(questions)]


def _ask_child(
    answer: Callable[[Question], Answer], questions: Sequence[Question], keep: Sequence[int]
) -> tuple[list[Answer], bool]:
    answers = []
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as replies:
        with os.fdopen(writing, "wb") as output:
            child = os.fork()
            if not child:
                try:
                    _confine([*keep, writing])
                    _serve(answer, questions, output)
                finally:
                    os._exit(0)
        try:
            with suppress(EOFError, ValueError, TypeError):
                while size := int.from_bytes(replies.read(4), "little"):
                    answers.append(marshal.loads(replies.read(size)))
        finally:
            replies.close()
            status = _reap(child)
    return answers, os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM


def _serve(
    answer: Callable[[Question], object], questions: Sequence[Question], output: BinaryIO
) -> None:
    for question in questions:
        signal.alarm(SECONDS_PER_ANSWER)
        reply = marshal.dumps(answer(question))  # type: ignore[arg-type]
        output.write(len(reply).to_bytes(4, "little") + reply)
        output.flush()


def _reap(child: int) -> int:
    try:
        return os.waitpid(child, 0)[1]
    except ChildProcessError:  # SIGCHLD is ignored
        return 0


def _confine(keep: list[int]) -> None:
    gc.disable()  # finalizers belong to the parent
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    # An inherited descriptor could keep probes attached after memtrace has gone.
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        if int(name) not in keep:
            with suppress(OSError):
                os.close(int(name))
    # libdw would open any path that the debug information names.
    limits = {
        resource.RLIMIT_NOFILE: 0,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_DATA: in_use + _EXTRA_MEMORY,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # already lower
            resource.setrlimit(kind, (limit, limit))
