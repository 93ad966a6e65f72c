"""Which Debian package holds the debug information for a system file."""

import subprocess
from functools import cache

from memtrace.report.explain import modules_without_lines
from memtrace.report.frames import is_system
from memtrace.report.model import Report

_IRREGULAR = {"libc6": "libc6-dbg", "libc-bin": "libc6-dbg"}


def debug_packages(report: Report) -> dict[str, str]:
    modules = filter(is_system, modules_without_lines(report))
    return {module: package for module in modules if (package := _debug_package(module))}


@cache
def _debug_package(module: str) -> str | None:
    # dpkg may know a file in /usr/lib by its older name in /lib.
    command = ["/usr/bin/dpkg-query", "--search", "--", module, module.removeprefix("/usr")]
    try:
        found = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=5)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    for line in found.stdout.decode(errors="replace").splitlines():
        if (package := line.partition(":")[0]) and " " not in package:
            return _IRREGULAR.get(package, f"{package}-dbgsym")
    return None
