"""Descriptors that a language's runtime keeps for itself, and that no program can close."""

import re

from memtrace.capture.stacks import RawStack
from memtrace.tracer.sites import function_at

# Name services, and the JVM's archive of its own classes.
_LIBRARIES = ("libnss_", "libjimage.so")
_FUNCTIONS = re.compile(
    r"_*(v?syslog(_chk|_internal)?|openlog(_internal)?|nscd_\w+)"
    r"|runtime\.netpoll.*"
    r"|Java_sun_nio_ch_\w*Dispatcher\w*_init"  # a socket to put in place of closed channels
)
_LOADER = "ld-linux-x86-64.so.2"  # it has files open if another thread exits during a dlopen
_LOG_SOCKETS = ("-> /dev/log", "-> /run/systemd/journal/dev-log")


def is_runtimes_by_stack(stack: RawStack) -> bool:
    libraries = _libraries(stack)
    return (
        libraries[:1] == [_LOADER]
        or any(name.startswith(_LIBRARIES) for name in libraries)
        or any(_FUNCTIONS.fullmatch(function_at(location)) for location in stack.locations)
    )


def is_runtimes_by_path(path: str, stack: RawStack) -> bool:
    if path.endswith(".jar"):  # class loaders keep them
        return not {"libjava.so", "libzip.so"}.isdisjoint(_libraries(stack))
    # The guard does not see syslog open its socket, and libc's frames may have no names.
    return path.endswith(_LOG_SOCKETS) and _libraries(stack)[:2] in ([], ["libc.so.6"] * 2)


def _libraries(stack: RawStack) -> list[str]:
    return [(location.elf and location.elf.soname) or "" for location in stack.locations]
