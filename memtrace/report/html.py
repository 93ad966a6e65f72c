"""One page that works offline, and stays small however large the run."""

import base64
import hashlib
import heapq
from functools import cache, partial
from operator import attrgetter
from typing import Any

import jinja2

from memtrace.report import explain, frames, grouping, overview, verdict
from memtrace.report.flame import CallTree
from memtrace.report.formats import WEIGHTS
from memtrace.report.model import Frame, Report, Site
from memtrace.report.wording import clipped, printable

LARGEST_PAGE = 4_500_000
LONGEST_TEXT = 400
# What a page holds at most. If that is too large, it holds half of each, and so on.
FINDINGS, NODES, SITES, REMARKS, FRAMES, POINTS = 200, 20_000, 1000, 100, 128, 1000
TIMELINE_SITES = 6


def render(report: Report) -> bytes:
    script = _environment().get_template("report.js").render()
    fill = partial(
        _environment().get_template("report.html").render,
        report=report,
        findings=verdict.ranked(grouping.condensed(report.findings)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        excerpt=partial(_excerpt, report),
    )
    tree = CallTree(report.sites)
    scale = 1
    while True:
        most = {"findings": FINDINGS, "remarks": REMARKS, "frames": FRAMES}
        page = fill(
            most={name: -(-count // scale) for name, count in most.items()},
            data=_flame(tree, NODES // scale) | _sites(report, scale) | _timeline(report),
        ).encode()
        if len(page) <= LARGEST_PAGE or scale > SITES:
            return page
        scale *= 2


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("memtrace.report"),
        autoescape=True,
        finalize=lambda value: _text(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {
        "explain": explain,
        "frames": frames,
        "grouping": grouping,
        "overview": overview,
        "verdict": verdict,
    }
    return environment


def _text(text: str) -> str:
    return printable(clipped(text, LONGEST_TEXT))


def _excerpt(report: Report, frame: Frame | None) -> list[tuple[int, str]]:
    if not (frame and frame.file and frame.line):
        return []
    lines = report.excerpts.get(frame.file, {})
    near = range(frame.line - 2, frame.line + 3)
    return [(number, lines[number].expandtabs(4)) for number in near if number in lines]


def _flame(tree: CallTree, most: int) -> dict[str, Any]:
    nodes = tree.nodes(most)
    used = {node.name: tree.names[node.name] for node in nodes}
    return {
        "weights": list(WEIGHTS),
        "names": {number: (_text(name), own) for number, (name, own) in used.items()},
        "nodes": nodes,
    }


def _sites(report: Report, scale: int) -> dict[str, Any]:
    """The largest sites by each weight, so that the table is right in every order."""
    share = SITES // scale // len(WEIGHTS)
    chosen: dict[int, Site] = {}
    for attribute in WEIGHTS.values():
        count = share if len(report.sites) > share * len(WEIGHTS) else len(report.sites)
        chosen |= {id(s): s for s in heapq.nlargest(count, report.sites, attrgetter(attribute))}
    lines: dict[str, int] = {}
    directory = report.directory
    rows = [
        {
            "name": _text(overview.site_name(site, directory)),
            **{name: getattr(site, attribute) for name, attribute in WEIGHTS.items()},
            "blocks": site.live_count,
            "error": site.error_bytes,
            "trend": overview.trend(site),
            "holder": site.holder and _text(explain.holder_chain(site.holder, directory)),
            "stack": [
                lines.setdefault(line, len(lines))
                for line in frames.trace(site.stack[:FRAMES], directory)
            ],
        }
        for site in chosen.values()
    ]
    return {
        "sites": rows,
        "siteCount": len(report.sites),
        "lines": list(map(_text, lines)),
        "firstWeight": "peak" if overview.peak_tells_more(report) else "live",
    }


def _timeline(report: Report) -> dict[str, Any]:
    timeline = report.timeline
    step = len(timeline.seconds) // POINTS + 1
    known = [item for item in timeline.sites.items() if 0 <= item[0] < len(report.sites)]
    largest = heapq.nlargest(TIMELINE_SITES, known, lambda item: max(item[1], default=0))
    series = [("whole heap", timeline.live_bytes)] + [
        (_text(overview.site_name(report.sites[index], report.directory)), values)
        for index, values in largest
    ]
    return {
        "seconds": timeline.seconds[::step],
        "series": [
            (name, [max(values[at : at + step]) for at in range(0, len(values), step)])
            for name, values in series
        ],
    }
