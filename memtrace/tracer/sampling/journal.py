"""Says one line whenever a site's verdict changes."""

import heapq

from memtrace.report import frames
from memtrace.report.model import Finding, Verdict
from memtrace.report.wording import size
from memtrace.tracer.naming import Namer
from memtrace.tracer.output import Output
from memtrace.tracer.sampling.subject import HOUR, Holding
from memtrace.tracer.sampling.tally import NOTHING, RISING, Tally

_FINDINGS = ("lost", "growing")
_SAMPLES_WORTH_A_LINE = 8  # with fewer, all verdicts but the findings change by chance
_MOST_LINES_AT_ONCE = 10


class Journal:
    def __init__(self, output: Output, namer: Namer) -> None:
        self._output, self._namer = output, namer
        self._told: dict[int, Verdict] = {}

    def update(self, tally: Tally, holdings: dict[int, Holding]) -> None:
        current = dict.fromkeys(self._told, NOTHING) | holdings
        changed = [site for site, held in current.items() if self._is_news(site, held)]
        drafts = {draft.allocated: draft for draft in tally.drafts()} if changed else {}
        for site in heapq.nlargest(
            _MOST_LINES_AT_ONCE, changed, key=lambda site: (site in drafts, current[site].bytes)
        ):
            held, before = current[site], self._told.get(site)
            self._told[site] = held.verdict
            finding = self._namer.finding(drafts[site]) if site in drafts else None
            if not (finding and self._output.suppresses(finding)):
                self._output.say(self._line(site, held, before, finding))

    def _is_news(self, site: int, held: Holding) -> bool:
        before = self._told.get(site, "churn")
        return held.verdict != before and (
            held.verdict in _FINDINGS
            or before in _FINDINGS
            or held.samples >= _SAMPLES_WORTH_A_LINE
            or (before == "too-early" and not held.samples)
        )

    def _line(self, site: int, held: Holding, before: Verdict | None, found: Finding | None) -> str:
        stack = self._namer[site].stack
        frame = frames.headline(stack)
        place = frames.describe(frame, "") + frames.through(stack, frame)
        change = f"{held.verdict} (was {before})" if before else held.verdict
        rate = f", +{size(held.rate * HOUR)}/h" * (held.verdict in RISING and held.rate > 0)
        return f"{change}: {place}: about {size(found.bytes if found else held.bytes)}{rate}"
