"""Descriptors that a language's runtime keeps for itself, and that no program can close."""

import re

from memtrace.capture.stacks import RawStack
from memtrace.tracer.sites import function_at

# Name services, and the JVM's archive of its own classes.
_LIBRARIES = ("libnss_", "libjimage.so")
_FUNCTIONS = re.compile(
    r"_*(v?syslog(_chk|_internal)?|openlog(_internal)?|nscd_\w+)|runtime\.netpoll.*"
)
_LOG_SOCKETS = ("-> /dev/log", "-> /run/systemd/journal/dev-log")


def is_kept_by_runtime(stack: RawStack) -> bool:
    return any(
        (location.elf and (location.elf.soname or "").startswith(_LIBRARIES))
        or _FUNCTIONS.fullmatch(function_at(location))
        for location in stack.locations
    )


def is_syslogs(path: str, stack: RawStack) -> bool:
    """The guard does not see libc open it, and libc's frames may have no names."""
    callers = [location.elf and location.elf.soname for location in stack.locations[:2]]
    return path.endswith(_LOG_SOCKETS) and callers in ([], ["libc.so.6"] * 2)
