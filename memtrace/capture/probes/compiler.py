"""Compiles bpf/ with bcc, in a child process: LLVM is large, and the wait can be put to use."""

import hashlib
import importlib.util
import os
import pickle
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from memtrace.binary.cache import cache_folder, replacing
from memtrace.errors import MemtraceError

SOURCES = Path(__file__).parents[2] / "native" / "bpf"


class NoProbesError(MemtraceError):
    """This machine or this user cannot run uprobes."""


def thread_bytes(depth: int) -> int:
    """Room for `struct thread`; the compiler checks that it is enough."""
    return 4608 + 8 * depth


def find_bcc() -> Path:
    """The distribution's package, by path: the one of that name on PyPI is something else."""
    for package in sorted(Path("/usr").glob("lib*/python3*/*-packages/bcc/libbcc.py")):
        return package.parent
    raise NoProbesError("bcc is not installed; install the package python3-bpfcc")


class Compilation:
    """Starts at once, unless an earlier run left its result in the cache; `result` waits for it."""

    def __init__(self, file: str, functions: list[str], depth: int) -> None:
        bcc = find_bcc()
        self.depth = depth
        sources = [path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]"))]
        inputs = file, functions, thread_bytes(depth), sources, bcc.stat().st_mtime_ns
        self._name = f"probes-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
        self._code: dict[str, bytes] = {}
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            self._code = pickle.loads((cache_folder() / self._name).read_bytes())
            return
        self._pipe, child_end = os.pipe()
        self._child = os.fork()
        if self._child == 0:
            try:
                os.close(self._pipe)
                with os.fdopen(child_end, "wb") as pipe:
                    pickle.dump(_compile(bcc, file, functions, depth), pipe)
            finally:
                os._exit(0)
        os.close(child_end)

    def result(self) -> dict[str, bytes]:
        """The instructions of each function."""
        if self._code:
            return self._code
        with os.fdopen(self._pipe, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(self._child, 0)
        outcome = pickle.loads(answer) if answer else "it crashed"
        if isinstance(outcome, str):
            raise NoProbesError(
                f"bcc cannot compile the probes ({outcome}); reinstall python3-bpfcc"
            )
        with suppress(OSError), replacing(cache_folder() / self._name) as cached:
            cached.write(answer)
        self._code = dict(outcome)
        return self._code


def _compile(package: Path, file: str, functions: list[str], depth: int) -> dict[str, bytes] | str:
    with tempfile.TemporaryFile("w+", errors="replace") as messages:
        os.dup2(messages.fileno(), 2)
        os.environ["BCC_KERNEL_SOURCE"] = str(SOURCES)
        flags = [f"-I{SOURCES}", f"-DDEPTH={depth}", f"-DTHREAD_BYTES={thread_bytes(depth)}"]
        try:
            module = _import_bcc(package).BPF(text=(SOURCES / file).read_text(), cflags=flags)
            return {name: module.dump_func(name) for name in functions}
        except Exception as error:  # bcc raises nothing more specific
            messages.seek(0)
            return next((line.strip() for line in messages if "error" in line), str(error))


def _import_bcc(package: Path) -> Any:
    spec = importlib.util.spec_from_file_location("bcc", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["bcc"] = bcc = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bcc)
    return bcc
