"""What /proc says about a process. A process that is gone has no threads and no status."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from memtrace.errors import MemtraceError
from memtrace.process.x86_64 import Syscall

_CONTENDED_LOCK = ["0x80", "0x2"]  # FUTEX_WAIT_PRIVATE on a lock word, as an arena's waiter does
_ENOUGH_CPU_NS = 1_000_000


def text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def require_own_namespace() -> None:
    """In the /proc of another PID namespace, our numbers name other processes."""
    if _link("/proc/self") != str(os.getpid()):
        raise MemtraceError(
            "/proc is missing or shows another PID namespace; mount this one's, "
            "as `unshare --mount-proc` does"
        )


def threads(pid: int) -> list[int]:
    try:
        return [int(entry.name) for entry in os.scandir(f"/proc/{pid}/task")]
    except OSError:
        return []


def status(thread: int) -> dict[str, str]:
    lines = (line.partition(":") for line in text(read(thread, "status")).split("\n"))
    return {key: value.strip() for key, _, value in lines if key}


def live_thread(pid: int) -> int | None:
    """A thread that still has the address space: the main thread may exit before the others."""
    if "VmSize" in status(pid):
        return pid
    return next((thread for thread in threads(pid) if "VmSize" in status(thread)), None)


def kilobytes(thread: int, *names: str) -> int:
    fields = status(thread)
    return sum(int(fields.get(name, "0").removesuffix("kB")) for name in names)


def session(pid: int) -> int | None:
    with suppress(OSError):
        return os.getsid(pid)
    return None


def children(pid: int) -> list[int]:
    return [
        int(child) for each in threads(pid) for child in read(pid, f"task/{each}/children").split()
    ]


def _link(path: str) -> str:
    with suppress(OSError):
        return text(bytes(Path(path).readlink()))
    return ""


def program(thread: int) -> str:
    return _link(f"/proc/{thread}/exe").removesuffix(" (deleted)")


def runs_privileged_program(pid: int) -> bool:
    """Whether its file is setuid or setgid, or has capabilities."""
    file = Path(f"/proc/{pid}/exe")
    try:
        setuid = file.stat().st_mode & (stat.S_ISUID | stat.S_ISGID)
    except OSError as error:
        return isinstance(error, PermissionError)
    with suppress(OSError):
        return bool(setuid) or "security.capability" in os.listxattr(file)
    return bool(setuid)


def arguments(thread: int) -> list[str]:
    return text(read(thread, "cmdline")).removesuffix("\0").split("\0")


def auxiliary_vector(thread: int) -> dict[int, int]:
    words = memoryview(read(thread, "auxv")).cast("Q")
    return dict(zip(words[::2], words[1::2], strict=False))


def epoll_data(thread: int) -> list[int]:
    """The words given to epoll_ctl. A server may keep its only pointer to a connection there."""
    words = []
    with suppress(OSError):
        for entry in os.scandir(f"/proc/{thread}/fd"):
            if _link(entry.path) == "anon_inode:[eventpoll]":
                words += re.findall(rb" data: *(\w+)", read(thread, f"fdinfo/{entry.name}"))
    return [int(word, 16) for word in words]


def own_environment() -> dict[bytes, bytes]:
    """The environment that memtrace was given; Python and memtrace both add to os.environ."""
    entries = (entry.partition(b"=") for entry in read(os.getpid(), "environ").split(b"\0"))
    return {name: value for name, _, value in entries if name}


def calls_in_flight(pid: int) -> Iterator[None]:
    """Yields until each thread has left any allocator call that it is in right now.

    A thread has if it sleeps on anything but a lock, or has run for longer than a call takes.
    """

    def cpu_time(thread: int) -> int:
        return int((read(pid, f"task/{thread}/schedstat").split() or [b"0"])[0])

    def may_be_inside(thread: int, cpu_before: int) -> bool:
        call = text(read(pid, f"task/{thread}/syscall")).split()
        if not call or cpu_time(thread) - cpu_before > _ENOUGH_CPU_NS:
            return False
        if status(thread).get("State", "Z")[0] not in "SZ":
            return True
        return call[0] == str(Syscall.FUTEX) and call[2:4] == _CONTENDED_LOCK

    unsure = {thread: cpu_time(thread) for thread in threads(pid)}
    while unsure := {thread: cpu for thread, cpu in unsure.items() if may_be_inside(thread, cpu)}:
        yield
