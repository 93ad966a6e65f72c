"""Finds the allocation sites whose unset bytes change what a program does."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple, Protocol

from memtrace.analysis.bisection import first_range, smallest_group

# Each is tried against zeros, which is what a lucky program gets from the kernel.
FILLS = (
    b"\xff",  # every bit flipped, and -1
    bytes(range(0x41, 0x7F, 2)),  # positive, and unlike the bytes nearby and in other blocks
    b"\xc2",  # negative and not -1, as a floating-point number too, where all ones is NaN
)
WHOLE, NOTHING = range(1 << 43), range(0)
UNSEEN = -1  # stands for all sites that no run has shown yet

MOST_CULPRITS = 32
MOST_CULPRITS_OF_A_CALL = 8
MOST_RANGES = 4
FIRST_CONFIRMATIONS, LATER_CONFIRMATIONS = 8, 4
_SEARCHES_FOR_UNSEEN = 3


class Plan(NamedTuple):
    """Which offsets of new blocks get the fill. All others get zeros."""

    fill: bytes = b"\0"
    sites: Mapping[int, range] | None = None  # None: the run need not tell sites apart
    otherwise: range = NOTHING


class Divergence(NamedTuple):
    """Where a run first differed from the first one."""

    channel: str
    first: str
    second: str
    place: str = ""
    hung: bool = False


class Site(NamedTuple):
    frames: tuple[Hashable, ...]
    largest: int


class Culprit(NamedTuple):
    site: int
    ranges: list[range]  # the divergence is that of the first
    divergence: Divergence
    accomplices: list[int]


class Laboratory(Protocol):
    sites: dict[int, Site]  # grows with each run that tells sites apart

    def run(self, plan: Plan, hurried: bool = False) -> Divergence | None:
        """A hurried run is taken for hung much sooner."""

    def say(self, text: str) -> None: ...


class NoiseError(Exception):
    """Two runs under one plan differed."""

    def __init__(self, divergence: Divergence, with_zeros: bool) -> None:
        self.divergence = divergence
        self.with_zeros = with_zeros


class Search:
    def __init__(self, laboratory: Laboratory) -> None:
        self.culprits: list[Culprit] = []
        self.gaps: list[str] = []
        self._laboratory = laboratory
        self._cleared: dict[int, range] = {}  # these keep zeros from now on
        self._fill = FILLS[0]
        self._may_hurry = True
        self._has_hung = False

    def run(self) -> None:
        """A clean verdict takes the control run, and one run for each fill."""
        self._control(Plan())
        for fill in FILLS:
            self._fill = fill
            while seen := self._try(Plan(fill, self._cleared or None, WHOLE), patient=True):
                if len(self.culprits) >= MOST_CULPRITS:
                    self.gaps.append("more sites matter than are listed; fix these and run again")
                    return
                if not self._cleared:
                    self._list_sites(seen)
                found = self._explain(seen)
                self.culprits += found
                if any(culprit.site == UNSEEN for culprit in found):
                    self.gaps.append("one site has another stack in each run, and may hide others")
                    return
                for culprit in found:
                    self._clear(culprit.site)

    def _control(self, plan: Plan) -> None:
        if divergence := self._laboratory.run(plan):
            raise NoiseError(divergence, with_zeros=True)

    def _try(self, plan: Plan, patient: bool = False) -> Divergence | None:
        hurried = self._has_hung and self._may_hurry and not patient
        divergence = self._laboratory.run(plan, hurried)
        self._has_hung |= bool(divergence and divergence.hung)
        return divergence

    def _try_only(self, chosen: Mapping[int, range], patient: bool = False) -> Divergence | None:
        unseen = chosen.get(UNSEEN, NOTHING)
        sites = dict.fromkeys(self._laboratory.sites if unseen else (), NOTHING) | dict(chosen)
        sites.pop(UNSEEN, None)
        return self._try(Plan(self._fill, sites, unseen), patient)

    def _differs(self, group: list[int]) -> bool:
        return bool(self._try_only(dict.fromkeys(group, WHOLE)))

    def _list_sites(self, seen: Divergence) -> None:
        """A fill can lead to sites that zeros do not, so both are run."""
        self._control(Plan(sites={}))
        if not self._try(Plan(self._fill, {}, WHOLE)):
            raise NoiseError(seen, with_zeros=False)
        self._laboratory.say(f"{seen.channel} changes with the fill; looking for the cause")

    def _explain(self, seen: Divergence) -> list[Culprit]:
        group = self._suspects()
        if not (confirmed := self._confirm(group)) and self._has_hung and self._may_hurry:
            self._may_hurry = False  # a run that was only slow may have misled the search
            return self._explain(seen)
        if not confirmed:
            raise NoiseError(seen, with_zeros=False)
        return list(self._narrow(group, confirmed))

    def _suspects(self) -> list[int]:
        sites = self._laboratory.sites
        for _ in range(_SEARCHES_FOR_UNSEEN):
            known = len(sites)
            candidates = [site for site in sites if site not in self._cleared]
            group = smallest_group([*candidates, UNSEEN], self._differs)
            if len(sites) == known or (UNSEEN not in group and self._differs(group)):
                break
        # Noise can bring a bystander into a group. It would have to strike thrice to keep it there.
        for site in list(group):
            others = [each for each in group if each != site]
            if others and (self._differs(others) or self._differs(others)):
                group = others
        return group if len(sites) == known or self._differs(group) else [UNSEEN]

    def _confirm(self, group: list[int]) -> Divergence | None:
        """Runs with the fill must all differ, and as many without it must all agree.

        Noise at any rate passes that at most once in 4 ** pairs. The order is the Thue-Morse
        sequence, which no noise with a period follows.
        """
        pairs = LATER_CONFIRMATIONS if self.culprits else FIRST_CONFIRMATIONS
        first = None
        for turn in range(2 * pairs):
            if turn.bit_count() % 2:
                self._control(Plan(self._fill, {}, NOTHING))
            elif divergence := self._try_only(dict.fromkeys(group, WHOLE), patient=not first):
                first = first or divergence
            else:
                return None
        return first

    def _narrow(self, group: list[int], confirmed: Divergence) -> Iterator[Culprit]:
        sites = self._laboratory.sites
        blocks = {site: range(sites[site].largest) for site in group if site in sites}
        chosen = dict.fromkeys(group, WHOLE)
        for site, block in blocks.items():
            chosen[site] = self._first_range(chosen, site, block or WHOLE)
        divergence = self._try_only(chosen, patient=True)
        for site in group:
            others = [each for each in group if each != site]
            if not divergence or site == UNSEEN:
                yield Culprit(site, [blocks.get(site, NOTHING)], confirmed, others)
                continue
            ranges = [chosen[site]]
            while len(ranges) < MOST_RANGES and (rest := blocks[site][ranges[-1].stop :]):
                if not self._try_only(chosen | {site: rest}):
                    break
                ranges.append(self._first_range(chosen, site, rest))
            yield Culprit(site, ranges, divergence, others)

    def _first_range(self, chosen: dict[int, range], site: int, within: range) -> range:
        return first_range(within, lambda part: bool(self._try_only(chosen | {site: part})))

    def _clear(self, site: int) -> None:
        """One faulty function with many callers must not use up the whole search."""
        self._cleared[site] = NOTHING
        sites = self._laboratory.sites
        blamed = (sites[each.site].frames for each in self.culprits)
        alike = [frames for frames in blamed if frames[:1] == sites[site].frames[:1]]
        if len(alike) < MOST_CULPRITS_OF_A_CALL:
            return
        levels = zip(*alike[-MOST_CULPRITS_OF_A_CALL:], strict=False)
        shared = tuple(level[0] for level in takewhile(lambda each: len(set(each)) == 1, levels))
        untried = {key for key, each in sites.items() if each.frames[: len(shared)] == shared}
        if untried := untried - self._cleared.keys():
            self._cleared |= dict.fromkeys(untried, NOTHING)
            self.gaps.append(
                f"{len(alike)} findings share one allocating call, and its other callers "
                f"({len(untried):,}) were not tried; fix it and run again"
            )
