"""Names for JIT-compiled code, from the /tmp/perf-PID.map that runtimes write for perf."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from memtrace.binary.paths import open_below
from memtrace.report.model import Frame

_HEX = rb"(?:0x)?([0-9a-fA-F]{1,16}) +"
_LINE = re.compile(rb"^ *" + _HEX + _HEX + rb"(\S.{0,4095})", re.MULTILINE)
_LARGEST_MAP = 256 << 20


class PerfMap:
    """Create it while the process lives. It holds the file open, and reads it when asked."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._descriptor: int | None = None
        self.find_file()

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def find_file(self) -> None:
        """Looks for the file, which a runtime may create late, if it has not been found yet."""
        if self._descriptor is not None:
            return
        with suppress(OSError, KeyError):
            lines = Path(f"/proc/{self._pid}/status").read_bytes().split(b"\n")
            status = {name: values for name, *values in map(bytes.split, filter(None, lines))}
            name = b"/tmp/perf-%s.map" % status[b"NSpid:"][-1]
            descriptor = open_below(f"/proc/{self._pid}/root", name)
            # Anyone can put a file in /tmp, and with a hard link it could be one of root's.
            file = os.fstat(descriptor)
            if b"%d" % file.st_uid in status[b"Uid:"]:
                self._descriptor = descriptor
            else:
                os.close(descriptor)

    def names(self, addresses: Iterable[int]) -> dict[int, str]:
        """Runtimes reuse code space, so the last line that covers an address wins."""
        wanted = sorted(set(addresses))
        if self._descriptor is None or not wanted:
            return {}
        size = min(os.fstat(self._descriptor).st_size, _LARGEST_MAP)
        text = os.pread(self._descriptor, size, 0).removeprefix(b"\xef\xbb\xbf")
        spans: dict[tuple[int, int], bytes] = {}  # of `wanted`, the latest line last
        for line in _LINE.finditer(text):
            start = int(line[1], 16)
            span = bisect_left(wanted, start), bisect_left(wanted, start + int(line[2], 16))
            if span[0] < span[1]:
                spans.pop(span, None)
                spans[span] = line[3]
        names: dict[int, str] = {}
        unnamed = list(range(len(wanted)))
        for (first, end), name in reversed(spans.items()):
            covered = slice(bisect_left(unnamed, first), bisect_left(unnamed, end))
            for index in unnamed[covered]:
                names[wanted[index]] = name.rstrip().decode(errors="backslashreplace")
            del unnamed[covered]
        return names


def jit_frames(maps: Mapping[int, PerfMap], addresses: Sequence[int]) -> list[tuple[Frame, ...]]:
    """`maps` gives, for an address, the map of the process in which it was seen."""
    by_map: dict[PerfMap, list[int]] = {}
    for address in maps.keys() & addresses:
        by_map.setdefault(maps[address], []).append(address)
    names: dict[int, str] = {}
    for perf_map, its_addresses in by_map.items():
        names |= perf_map.names(its_addresses)
    return [(Frame(names.get(address), None, None, None, address),) for address in addresses]
