"""--fds: follows each traced image's descriptors, warns of old ones, and reports leaks."""

from __future__ import annotations

import functools
import time
from itertools import chain
from typing import TYPE_CHECKING

from memtrace.analysis.descriptors import Held, Origin
from memtrace.analysis.events import EventKind, Events
from memtrace.capture.image import Image
from memtrace.capture.source import UntraceableError
from memtrace.process import descriptors, procfs
from memtrace.report import frames
from memtrace.report.model import Descriptor
from memtrace.report.wording import counted, duration
from memtrace.tracer.descriptors.runtime import is_runtimes_by_path, is_runtimes_by_stack
from memtrace.tracer.descriptors.watch import DescriptorWatch, Rise
from memtrace.tracer.drafts import Draft, blank_finding, seconds_since
from memtrace.tracer.traced import Traced

if TYPE_CHECKING:
    from memtrace.capture.probes.descriptors import CallSource
    from memtrace.tracer.tracer import Tracer

_LOOKS_IN_A_LIFE = 10
_SECONDS_BETWEEN_LOOKS = (0.05, 1.0)
_LARGEST_SHARE_OF_TIME = 0.05
_MOST_WARNINGS_AT_ONCE = 20  # for one site; the rest are summed up
_MOST_LISTED = 1000
_SEVERAL = 3
_UNLISTED = "its descriptors could not be listed in /proc ({})"


class DescriptorChecker:
    def __init__(self, tracer: Tracer) -> None:
        """Raises NoProbesError, unless the tracer's source reports descriptors by itself."""
        self._tracer, self._settings, self._results = tracer, tracer.settings, tracer.results
        self._watches: dict[Image, DescriptorWatch] = {}
        self._next_look = 0.0
        self._left_by_system = 0
        self._is_runtimes = functools.cache(
            lambda site: is_runtimes_by_stack(self._results.stacks[site])
        )
        self._calls: CallSource | None = None
        if not tracer.source.sees_descriptors:
            from memtrace.capture.probes.descriptors import CallSource

            self._calls = CallSource(tracer.keeper, self._settings.depth)
        if not self._settings.heap:
            tracer.source.unchecked = ("the heap",)

    @property
    def wake_on(self) -> tuple[int, ...]:
        return self._calls.wake_on if self._calls else ()

    def begin(self, traced: Traced) -> None:
        image = traced.image
        inherited: dict[int, str] = {}  # the guard tells of them, since it has a head start
        if self._calls:
            try:
                self._calls.begin(image)
            except UntraceableError as error:
                image.gaps.append(f"its descriptors were not traced: {error}")
                return
            try:
                inherited = descriptors.links(procfs.live_thread(image.pid) or image.pid, {})
            except OSError as error:
                image.gaps.append(_UNLISTED.format(error.strerror or "it has ended"))
                self._calls.end(image, running=True)
                return
        grace = self._settings.fd_grace * self._tracer.keeper.holds_for_ever
        parent = self._watches.get(image.parent) if image.parent else None
        grace_ends = parent.grace_ends if parent else time.monotonic_ns() + int(grace * 1e9)
        self._watches[image] = DescriptorWatch(traced, inherited, self._settings, grace_ends)

    def drain(self) -> None:
        for image, events in self._calls.drain() if self._calls else ():
            if watch := self._watches.get(image):
                watch.table.apply(events)

    def overhear(self, image: Image, events: Events) -> None:
        """A batch from the tracer's own source."""
        if (watch := self._watches.get(image)) is None:
            return
        if not self._calls:
            watch.table.apply(events)
        elif (events["kind"] == EventKind.LIBRARIES).any():
            self.drain()  # stacks may pass through a library that has just gone
            self._calls.libraries_changed(image)

    def tick(self) -> None:
        if (started := time.monotonic()) < self._next_look:
            return
        watches = [watch for watch in self._watches.values() if watch.traced.leaks_count]
        listed = [watch for watch in watches if watch.look(self._tracer.drain)]
        shortest, longest = _SECONDS_BETWEEN_LOOKS
        wanted = min(max(self._settings.fd_min_life / _LOOKS_IN_A_LIFE, shortest), longest)
        spent = time.monotonic() - started
        self._next_look = started + max(wanted, spent / _LARGEST_SHARE_OF_TIME)
        for watch in listed:
            self._warn(watch)

    def at_exit(self, image: Image, thread: int, crashed: bool) -> None:
        """A process that a signal ends had no chance to tidy up: it counts as a running one."""
        if watch := self._watches.get(image):
            watch.exited = watch.look(self._tracer.drain, thread) and not crashed

    def end(self, image: Image, running: bool, replaced: bool) -> None:
        if (watch := self._watches.get(image)) is None:
            return
        if running:
            self._tracer.drain()
            watch.look(self._tracer.drain, procfs.live_thread(image.pid))
        if self._calls:
            self._calls.end(image, running)
        if self._calls or not self._settings.heap:  # or else the block table has counted them
            self._results.summary.lost_events += watch.table.lost_events
        del self._watches[image]
        if not watch.traced.leaks_count:
            self._left_by_system += sum(map(len, watch.by_site().values())) * watch.exited
            return
        if watch.failure and not replaced:
            image.gaps.append(_UNLISTED.format(watch.failure))
        if not watch.table.whole:
            image.gaps.append("some calls were missed, so earlier descriptors were not checked")
        if not replaced:  # the next program inherits whatever exec has not closed
            self._judge(watch, running)

    def close(self) -> None:
        if self._calls:
            self._calls.close()
        if self._left_by_system:
            left = counted(self._left_by_system, "descriptor")
            self._note(f"system programs left {left} open: no findings without --all-children")

    def _suspects(self, watch: DescriptorWatch, since: int) -> dict[int, list[Held]]:
        sites = watch.by_site(since)
        return {site: group for site, group in sites.items() if not self._is_runtimes(site)}

    def _programs_own(self, group: list[Held]) -> list[Held]:
        stacks = self._results.stacks
        return [held for held in group if not is_runtimes_by_path(held.path, stacks[held.site])]

    def _warn(self, watch: DescriptorWatch) -> None:
        min_life = self._settings.fd_min_life
        sites = self._suspects(watch, watch.grace_ends)
        due = {
            site: [held for held in group if not held.warned and watch.age(held) >= min_life]
            for site, group in sites.items()
        }
        watch.find_paths(chain.from_iterable(due.values()))
        for site, group in due.items():
            for held in group:
                held.warned = True
            group = self._programs_own(group)
            for held in group[:_MOST_WARNINGS_AT_ONCE]:
                what = f"fd {held.number} ({held.path}) has been open for over {duration(min_life)}"
                self._say(watch, site, f"warning: {what}")
            if (more := len(group) - _MOST_WARNINGS_AT_ONCE) > 0:
                self._say(watch, site, f"warning: so have {counted(more, 'other descriptor')}")
        for site, rise in watch.rises(sites).items():
            if site not in watch.announced:
                watch.announced.add(site)
                left = rise.seconds_to_limit
                limit = "" if left is None else f", {duration(left)} until the limit"
                rate = f"{len(sites[site]):,} open, {rise.per_hour:,.0f} more an hour{limit}"
                self._say(watch, site, f"warning: the count of descriptors keeps rising ({rate})")

    def _judge(self, watch: DescriptorWatch, running: bool) -> None:
        rises = watch.rises(self._suspects(watch, watch.grace_ends))
        sites = self._suspects(watch, 0 if watch.exited else watch.grace_ends)
        watch.find_paths(chain.from_iterable(sites.values()))
        for site, group in sites.items():
            if not (group := self._programs_own(group)):
                continue
            old = sum(watch.age(held) >= self._settings.fd_min_life for held in group)
            life = duration(self._settings.fd_min_life)
            if watch.exited or site in rises:
                self._report(watch, site, group, rises.get(site))
            elif old:
                what = f"{counted(old, 'descriptor')} stayed open for over {life}"
                self._note(self._about(watch, site, f"{what}, with no steady rise in the count"))
            elif running and len(group) >= _SEVERAL:
                what = f"{len(group):,} descriptors are open, but none for {life} yet"
                self._note(self._about(watch, site, f"{what} (see --fd-min-life)"))

    def _report(
        self, watch: DescriptorWatch, site: int, group: list[Held], rise: Rise | None
    ) -> None:
        unseen = all(held.origin is Origin.UNSEEN for held in group)
        if unseen and not self._calls:  # it may be one that libc keeps for itself
            what = f"{counted(len(group), 'descriptor')} ({group[0].path})"
            watch.traced.image.gaps.append(
                f"the guard did not see who opened {what}; --no-guard watches system calls"
            )
            return
        draft = self._draft(watch, site, group)
        if unseen:
            draft.finding.note = "No system call was seen to open it; io_uring needs none."
        if rise:
            draft.finding.growth_per_hour, draft.finding.seconds_to_limit = rise
        self._results.drafts.append(draft)

    def _draft(self, watch: DescriptorWatch, site: int, group: list[Held]) -> Draft:
        finding = blank_finding(watch.traced.image, "fd-leak", len(group), 0)
        finding.probable = False  # whatever is known of its allocator
        finding.descriptors = [
            Descriptor(h.number, h.serial, seconds_since(self._results.began, h.time), h.path)
            for h in group[:_MOST_LISTED]
        ]
        if group:
            finding.path, finding.time = group[0].path, finding.descriptors[0].opened
        return Draft(finding, allocated=site)

    def _about(self, watch: DescriptorWatch, site: int, text: str) -> str | None:
        """`text` with the opener and the process, or None if the user has suppressed the site."""
        finding = self._tracer.namer.finding(self._draft(watch, site, []))
        if self._tracer.output.suppresses(finding):
            return None
        opener = frames.describe(frames.headline(finding.stacks.allocated), "")
        return f"{text}; opened at {opener}, in pid {finding.pid}"

    def _say(self, watch: DescriptorWatch, site: int, text: str) -> None:
        if line := self._about(watch, site, text):
            self._tracer.output.say(line)

    def _note(self, text: str | None) -> None:
        if text:
            self._results.notes[text] = None
