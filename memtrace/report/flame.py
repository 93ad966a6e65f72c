"""The call tree behind a flame graph, in a bounded number of nodes."""

import heapq
from bisect import bisect_right
from functools import cache
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from memtrace.report import frames
from memtrace.report.formats import WEIGHTS
from memtrace.report.model import Frame, Site


class Node(NamedTuple):
    parent: int  # an earlier node; the root is first, and its own parent
    name: int  # an index into `CallTree.names`
    weights: list[int]  # in the order of WEIGHTS, callees included


class CallTree:
    """With the stacks sorted, a node is a range of them, and is found only when it is wanted."""

    def __init__(self, sites: list[Site]) -> None:
        self.names: list[tuple[str, bool]] = [("all", False)]  # and whether it is the user's own

        @cache
        def intern(name: str, own: bool) -> int:
            self.names.append((name, own))
            return len(self.names) - 1

        @cache
        def number(frame: Frame) -> int:
            if frames.is_startup(frame):
                return 0  # every stack has them
            return intern(frames.short_name(frame), frames.is_own(frame))

        paths = [(tuple(filter(None, map(number, reversed(site.stack)))), site) for site in sites]
        paths.sort(key=itemgetter(0))
        self._paths = [path for path, _ in paths]
        self._sums = [
            [0, *accumulate(getattr(site, attribute) for _, site in paths)]
            for attribute in WEIGHTS.values()
        ]

    def nodes(self, most: int) -> list[Node]:
        """The heaviest nodes by any weight. The rest count towards their callers."""
        nodes: list[Node] = []
        waiting = [(0.0, 0, 0, len(self._paths), 0, 0)]
        while waiting and len(nodes) < most:
            _, depth, start, end, parent, name = heapq.heappop(waiting)
            nodes.append(Node(parent, name, [sums[end] - sums[start] for sums in self._sums]))
            while start < end:
                callee = self._paths[start][depth : depth + 1]
                stop = bisect_right(
                    self._paths, callee, start, end, key=itemgetter(slice(depth, depth + 1))
                )
                share = max((sums[stop] - sums[start]) / (sums[-1] or 1) for sums in self._sums)
                if callee and share:
                    child = -share, depth + 1, start, stop, len(nodes) - 1, callee[0]
                    heapq.heappush(waiting, child)
                start = stop
        return nodes
