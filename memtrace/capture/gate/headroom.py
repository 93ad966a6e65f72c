"""How much memory a process can spare. The gate's pages count against its limits."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from memtrace.errors import MemtraceError
from memtrace.process import procfs

CGROUPS = Path("/sys/fs/cgroup")
# By controller: the folder, and the names of the limit, the usage and the cache that can go.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_LIMITS = (("Max address space", "VmSize"), ("Max data size", "VmData"))


def spare_memory(pid: int) -> int:
    available = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    groups = procfs.text(procfs.read(pid, "cgroup"))
    return min([1024 * int(available[0]), *spare_in_cgroups(groups, CGROUPS)])


def spare_in_cgroups(groups: str, root: Path) -> Iterator[int]:
    """`groups` is the text of /proc/PID/cgroup. Each level may have a limit."""
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", groups, re.MULTILINE):
        mount, limit, usage, cache = _VERSIONS[controller]
        for level in (Path(path), *Path(path).parents):
            folder = root / mount / level
            with suppress(OSError, ValueError):  # not mounted there, or "max"
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(stat.get(cache, 0))
                yield int((folder / limit).read_text()) - used


def require_address_space(pid: int, size: int) -> None:
    """The gate takes at most half of what `ulimit -v` and `ulimit -d` leave."""
    thread = procfs.live_thread(pid) or pid
    limits = procfs.text(procfs.read(thread, "limits"))
    for name, field in _LIMITS:
        for limit in re.findall(rf"{name} +(\d+)", limits):
            if int(limit) - 1024 * procfs.kilobytes(thread, field) < 2 * size:
                raise MemtraceError(
                    f"its limit on {name.removeprefix('Max ')} leaves too little room for the "
                    f"gate's {size >> 20} MiB; raise it with prlimit"
                )
