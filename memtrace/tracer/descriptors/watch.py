"""One image's descriptors: as the kernel last listed them, and how their counts have moved."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from memtrace.analysis.descriptors import DescriptorTable, Held, Origin
from memtrace.analysis.descriptors_growth import Counts, rise_per_second
from memtrace.process import descriptors, procfs
from memtrace.process.descriptors import Paths, kind_of
from memtrace.tracer.settings import Settings
from memtrace.tracer.traced import Traced

_NEAR_THE_LIMIT = 0.98


class Rise(NamedTuple):
    per_hour: float
    seconds_to_limit: float | None


class DescriptorWatch:
    def __init__(
        self, traced: Traced, inherited: dict[int, str], settings: Settings, grace_ends: int
    ) -> None:
        self.traced = traced
        self.table = DescriptorTable(inherited)
        self.grace_ends = grace_ends
        self.listed_at = time.monotonic_ns()
        self.failure: str | None = None  # of the latest look
        self.exited = False
        self.announced: set[int] = set()  # sites
        self._settings = settings
        self._thread = traced.image.pid
        self._limit: int | None = None
        self._by_site: dict[int, Counts] = defaultdict(Counts)
        self._earlier: dict[str, Counts] = defaultdict(Counts)  # by kind
        self._count_earlier()

    def look(self, drain: Callable[[], object], thread: int | None = None) -> bool:
        """Compare the table with the kernel's list. `thread` is given for a last look."""
        self._thread = thread or procfs.live_thread(self.traced.image.pid) or self._thread
        known = self.table.expect_list()
        try:
            links = descriptors.links(self._thread, {} if thread else known)
        except OSError as error:
            self.failure = error.strerror or "it has ended"
            return False
        self.listed_at, self.failure = time.monotonic_ns(), None
        self._limit = descriptors.limit(self._thread)
        drain()
        self.table.compare(links, self.listed_at)
        self._count_earlier()
        sites = self.by_site(self.grace_ends)
        for site in self._by_site.keys() | sites.keys():
            self._by_site[site].add(self.listed_at / 1e9, len(sites.get(site, ())))
        return True

    def by_site(self, since: int = 0) -> dict[int, list[Held]]:
        """Those of the wanted kinds that the process has opened itself, oldest first."""
        sites: dict[int, list[Held]] = {}
        for held in self.table.confirmed():
            own = held.origin is not Origin.BEFORE and held.time >= since
            if own and kind_of(held.link) in self._settings.fd_kinds:
                sites.setdefault(held.site, []).append(held)
        return sites

    def age(self, held: Held) -> float:
        return (self.listed_at - held.time) / 1e9

    def find_paths(self, group: Iterable[Held]) -> None:
        paths = Paths(self.traced.image.pid, self._thread)
        for held in group:
            path = paths.of(held.number, held.link)
            # A connection that has ended no longer shows its address.
            held.path = held.path if held.path and path.endswith("]") else path

    def rises(self, sites: dict[int, list[Held]]) -> dict[int, Rise]:
        """Of those sites whose counts keep rising."""
        count, limit = len(self.table.held), self._limit
        exhausted = limit is not None and count >= int(limit * _NEAR_THE_LIMIT)
        min_life = self._settings.fd_min_life
        rates = {}
        for site, group in sites.items():
            if self.age(group[0]) < min_life:
                continue
            opened = [held.time / 1e9 for held in group]
            history = self._by_site[site], self._earlier[kind_of(group[-1].link)]
            rate = rise_per_second(opened, *history, self.listed_at / 1e9, min_life)
            if exhausted and not rate and (span := opened[-1] - opened[0]):
                rate = rise_per_second(opened, *history, opened[-1], span)  # until it could not
            if rate:
                rates[site] = rate
        left = max(0, limit - count) / sum(rates.values()) if limit and rates else None
        return {site: Rise(rate * 3600, left) for site, rate in rates.items()}

    def _count_earlier(self) -> None:
        earlier = (held for held in self.table.confirmed() if held.origin is Origin.BEFORE)
        kinds = Counter(kind_of(held.link) for held in earlier)
        for kind in self._earlier.keys() | kinds.keys():
            self._earlier[kind].add(self.listed_at / 1e9, kinds[kind])
