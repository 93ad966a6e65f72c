"""Tries what each mode needs of this machine."""

import mmap
import os
import platform
import shutil
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from memtrace.capture.probes import features
from memtrace.capture.probes.compiler import SOURCES, Compilation, find_bcc
from memtrace.errors import MemtraceError
from memtrace.process import procfs, ptrace
from memtrace.tracer.settings import Settings

_CAP_SYS_PTRACE = 19
_MADV_GUARD_INSTALL = 102


class Check(NamedTuple):
    subject: str
    works: bool
    text: str  # what was found, or the remedy
    needed: bool = True


def checks() -> Iterator[Check]:
    for subject, trial in _NEEDS.items():
        yield _try(subject, trial)
    for subject, trial in _EXTRAS.items():
        yield _try(subject, trial)._replace(needed=False)


def _try(subject: str, trial: Callable[[], str]) -> Check:
    try:
        return Check(subject, True, trial())
    except MemtraceError as error:
        return Check(subject, False, str(error))


def _system() -> str:
    if platform.machine() != "x86_64":
        raise MemtraceError(f"memtrace does not run on {platform.machine()}; use an x86-64 machine")
    procfs.require_own_namespace()
    return f"Linux {platform.release()} on x86-64"


def _native_parts() -> str:
    if not any(SOURCES.parent.glob("*.so")):
        raise MemtraceError("it was not built; install memtrace again, with gcc and make present")
    return "built"


def _probes() -> str:
    from memtrace.capture.probes.program import Program

    features.require_probes()
    program = Program(Compilation("heap.c", ["on_probe"], Settings.depth), ring_bytes=1 << 20)
    return (
        "uprobe_multi links" if program.multi else "perf-event uprobes, which are slower to remove"
    )


def _ptrace() -> str:
    child = os.fork()
    if child == 0:
        try:
            signal.pause()
        finally:
            os._exit(0)
    try:
        ptrace.seize(child)
    except OSError:
        raise MemtraceError(
            "not permitted, so only --guard works; give the container CAP_SYS_PTRACE"
        ) from None
    finally:
        os.kill(child, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(child, 0)[1]):
            ptrace.resume(child)
    return "permitted"


def _attaching() -> str:
    if int(procfs.status(os.getpid())["CapEff"], 16) >> _CAP_SYS_PTRACE & 1:
        return "any process"
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if yama.exists() and int(yama.read_text()):
        raise MemtraceError("Yama forbids it; use sudo, or `sysctl kernel.yama.ptrace_scope=0`")
    return "your own processes; others need root or CAP_SYS_PTRACE"


def _seccomp() -> str:
    if features.seccomp_kills_return_probes():
        raise MemtraceError("return probes would kill them, so they are refused; update the kernel")
    return "safe to probe"


def _guard_regions() -> str:
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        try:
            page.madvise(_MADV_GUARD_INSTALL)
        except OSError:
            raise MemtraceError(
                "--fence can cover fewer blocks at once; Linux 6.13 has them"
            ) from None
    return "--fence costs no mappings"


def _gdb() -> str:
    if path := shutil.which("gdb"):
        return path
    raise MemtraceError("--gdb needs it; install the package gdb")


_NEEDS: dict[str, Callable[[], str]] = {
    "system": _system,
    "guard library": _native_parts,
    "bcc": lambda: str(find_bcc()),
    "eBPF": _probes,
    "ptrace": _ptrace,
    "attaching": _attaching,
}
_EXTRAS: dict[str, Callable[[], str]] = {
    "seccomp targets": _seccomp,
    "guard regions": _guard_regions,
    "gdb": _gdb,
}
