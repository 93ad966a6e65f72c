"""What /proc says about a process's descriptors. Their files are never opened or examined."""

import functools
import ipaddress
import os
import re
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

from memtrace.process import procfs
from memtrace.process.system import syscall
from memtrace.process.x86_64 import Syscall

_INTERNET_TABLES = {"TCP": "tcp", "TCPv6": "tcp6", "UDP": "udp", "UDPv6": "udp6"}


def kind_of(link: str) -> str:
    if link.startswith("/") and not link.startswith("/memfd:"):
        return "files"
    return {"socket": "sockets", "pipe": "pipes"}.get(link.partition(":")[0], "others")


def links(thread: int, known: dict[int, str]) -> dict[int, str]:
    """What each descriptor refers to, unless that is `known`. Raises OSError."""
    found = {}
    with os.scandir(f"/proc/{thread}/fd") as entries:
        for entry in entries:
            number = int(entry.name)
            with suppress(FileNotFoundError):
                found[number] = known.get(number) or _link(thread, number)
    if "VmSize" not in procfs.status(thread):  # a thread that has exited lists none
        raise ProcessLookupError
    return found


def _link(thread: int, number: int) -> str:
    try:
        return procfs.text(bytes(Path(f"/proc/{thread}/fd/{number}").readlink()))
    except (FileNotFoundError, PermissionError):
        raise
    except OSError as error:  # such as a path longer than a page
        return f"/... ({error.strerror})"


def limit(thread: int) -> int | None:
    match = re.search(rb"Max open files +(\d+)", procfs.read(thread, "limits"))
    return int(match[1]) if match else None


class Paths:
    """Puts an address in place of a socket's link. Each table of sockets is read once."""

    def __init__(self, pid: int, thread: int) -> None:
        self._pid, self._thread = pid, thread
        self._table = functools.cache(self._read_table)

    def of(self, number: int, link: str) -> str:
        if kind_of(link) != "sockets":
            return link
        try:
            name = os.getxattr(f"/proc/{self._thread}/fd/{number}", "system.sockprotoname")
        except OSError:
            return link
        protocol, inode = procfs.text(name).rstrip("\0"), link.removeprefix("socket:[")[:-1]
        if protocol.startswith("UNIX"):
            protocol, ends = "unix", self._unix_ends(number, int(inode))
        else:
            protocol = _INTERNET_TABLES.get(protocol, protocol.lower())
            known = protocol in _INTERNET_TABLES.values()
            ends = self._table(protocol).get(inode, ("", "")) if known else ("", "")
        own, peer = ends
        address = f"{own} -> {peer}".lstrip() if peer else own
        return f"{protocol} {address or link}"

    def _read_table(self, name: str) -> dict[str, tuple[str, str]]:
        lines = procfs.text(procfs.read(self._thread, f"net/{name}")).splitlines()[1:]
        rows = map(str.split, lines)
        return {row[9]: (_internet_address(row[1]), _internet_address(row[2])) for row in rows}

    def _unix_ends(self, number: int, inode: int) -> tuple[str, str]:
        """/proc does not show the peer, so this borrows the socket. That would not do for an
        internet socket, which would take on the traffic class of memtrace's cgroup."""
        own = peer = ""
        with suppress(OSError), ExitStack() as stack:
            process = os.pidfd_open(self._pid)
            stack.callback(os.close, process)
            copy = syscall(Syscall.PIDFD_GETFD, process, number, 0)
            stack.callback(os.close, copy)
            borrowed = socket.socket(fileno=copy)
            stack.callback(borrowed.detach)
            if os.fstat(copy).st_ino == inode:
                own = _unix_address(borrowed.getsockname())
                peer = _unix_address(borrowed.getpeername())
        return own, peer


def _internet_address(field: str) -> str:
    digits, port = field.split(":")
    words = struct.unpack(f">{len(digits) // 8}I", bytes.fromhex(digits))
    host = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    shown = f"[{host}]" if host.version == 6 else str(host)
    return f"{shown}:{int(port, 16)}" if int(port, 16) else ""


def _unix_address(name: str | bytes) -> str:
    return procfs.text(os.fsencode(name).replace(b"\0", b"@"))
