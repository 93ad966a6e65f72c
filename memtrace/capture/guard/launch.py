"""Starts a program under the guard. Cheap to import, so that the program need not wait."""

import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from memtrace.capture.guard.library import library_path
from memtrace.capture.guard.settings import VARIABLE, Settings
from memtrace.capture.guard.switchboard import Switchboard
from memtrace.capture.ring.layout import ticks_agree
from memtrace.errors import MemtraceError
from memtrace.process.keeper.spawn import Command

_TICKS_AGREE, _HOLDS_ERRORS, _TRACKS_DESCRIPTORS = 1, 2, 4
_USE_PROBES = "run it as root with --no-guard, which uses eBPF"


class GuardLaunch:
    def __init__(self, settings: Settings, holds_errors: bool = False, fds: bool = False) -> None:
        """`holds_errors`: a thread stops for the keeper after an error, so gdb can take over."""
        self.settings = settings
        self.began = time.monotonic_ns()
        self.switchboard = Switchboard()
        self._flags = _TICKS_AGREE * ticks_agree() | _HOLDS_ERRORS * holds_errors
        self._flags |= _TRACKS_DESCRIPTORS * fds

    def prepare(self, command: Command) -> Command:
        link = b"%s%d" % (self.switchboard.address, self._flags)
        return with_guard(command, self.settings, link, _USE_PROBES)


def with_guard(command: Command, settings: Settings, link: bytes, remedy: str) -> Command:
    """Adds the guard to the environment, or refuses a program that would not load it."""
    library = library_path()
    if set(str(library)) & set(" :"):
        raise MemtraceError(
            f"LD_PRELOAD cannot name {library}; install memtrace in a path without ' ' or ':'"
        )
    with command.user.acting():
        _refuse_if_unguardable(command, remedy)
        _try_file(library, os.O_RDONLY, f"{command.user.name} cannot load the guard")
        if log := settings.values.get("log"):
            _try_file(Path(str(log)), os.O_WRONLY | os.O_CREAT, "cannot write the guard's log")
    preloads = [bytes(library), command.environment.get(b"LD_PRELOAD", b"")]
    added = {
        b"LD_PRELOAD": b":".join(filter(None, preloads)),
        b"MEMTRACE_LINK": link,
        VARIABLE.encode(): os.fsencode(str(settings)),
    }
    return command._replace(environment=command.environment | added)


def _try_file(path: Path, flags: int, failure: str) -> None:
    try:
        os.close(os.open(path, flags | os.O_NONBLOCK, 0o666))
    except OSError as error:
        raise MemtraceError(f"{failure}, {path}: {error.strerror}; check its folder") from None


def _refuse_if_unguardable(command: Command, remedy: str) -> None:
    name = command.arguments[0]
    path = shutil.which(name, path=os.fsdecode(command.environment.get(b"PATH", os.defpath)))
    with suppress(OSError):  # launching it will say what is wrong
        if path and (reason := _why_unguardable(path, remedy)):
            raise MemtraceError(f"{name} {reason}")


def _why_unguardable(path: str, remedy: str) -> str | None:
    if Path(path).stat().st_mode & (stat.S_ISUID | stat.S_ISGID):
        return "is setuid or setgid, so it would ignore the guard; check a copy without that bit"
    with Path(path).open("rb") as file:
        start = file.read(4096)
    if not start.startswith(b"\x7fELF") or b"/ld-linux-x86-64.so" in start:
        return None
    from memtrace.binary.elf import ElfFile  # loads numpy, which the usual program must not await

    elf = ElfFile.open(path)
    if not elf.is_x86_64:
        return "is not an x86-64 program, which the guard needs"
    if not elf.interpreter and not elf.soname:  # the loader can be run as a program
        return f"is statically linked, so it cannot load the guard; {remedy}"
    if "musl" in (elf.interpreter or ""):
        return f"uses musl, and the guard needs glibc; {remedy}"
    return None
