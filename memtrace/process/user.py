"""The user that a traced program runs as, and whose rights bound the files memtrace opens."""

import ctypes
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from memtrace.errors import MemtraceError
from memtrace.process import procfs
from memtrace.process.system import syscall
from memtrace.process.x86_64 import Syscall


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    home: str

    @property
    def is_other(self) -> bool:
        return self.uid != os.geteuid()

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Give this thread the user's rights on files, and no more."""
        if not self.is_other or os.geteuid() != 0:
            yield
            return
        own_groups = tuple(os.getgroups())
        try:
            _set_file_identity(self.uid, self.gid, self.groups)
            yield
        finally:
            _set_file_identity(os.geteuid(), os.getegid(), own_groups)

    def become(self) -> None:
        """Drop to this user for good, in a child that is about to exec."""
        if self.is_other:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)

    def environment(self) -> dict[bytes, bytes]:
        variables = procfs.own_environment()
        if self.is_other:
            name, home = os.fsencode(self.name), os.fsencode(self.home)
            variables |= {b"USER": name, b"LOGNAME": name, b"HOME": home}
        return variables


def _set_file_identity(uid: int, gid: int, groups: tuple[int, ...]) -> None:
    # Raw calls, because the C library's would change every thread.
    members = (ctypes.c_uint32 * len(groups))(*groups)
    syscall(Syscall.SETGROUPS, len(groups), ctypes.addressof(members))
    syscall(Syscall.SETFSGID, gid)
    syscall(Syscall.SETFSUID, uid)


def _with_ids(uid: int, gid: int, groups: list[int]) -> User:
    with suppress(KeyError):
        entry = pwd.getpwuid(uid)
        return User(uid, gid, tuple(groups), entry.pw_name, entry.pw_dir)
    return User(uid, gid, tuple(groups), str(uid), "/")


def current_user() -> User:
    return _with_ids(os.geteuid(), os.getegid(), os.getgroups())


def chosen_user(name: str | None = None) -> User:
    """The named user; else the one who called sudo; else the current one."""
    if name is None and os.geteuid() == 0:
        name = os.environ.get("SUDO_UID")
    if name is None:
        return current_user()
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise MemtraceError(f"there is no user {name!r}; give --user a name or a uid") from None
    if os.geteuid() not in (0, entry.pw_uid):
        raise MemtraceError(f"only root can run a program as {entry.pw_name}; use sudo")
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return User(entry.pw_uid, entry.pw_gid, tuple(groups), entry.pw_name, entry.pw_dir)


def user_of(pid: int) -> User | None:
    status = procfs.status(pid)
    if not status:
        return None
    uid, gid = (int(status[key].split()[1]) for key in ("Uid", "Gid"))
    return _with_ids(uid, gid, [int(group) for group in status["Groups"].split()])
