"""What is said of the run as a whole, in every format that people read."""

import heapq
from collections.abc import Iterator

from memtrace.report import frames
from memtrace.report.model import Report, Site
from memtrace.report.wording import counted, size


def totals(report: Report) -> Iterator[str]:
    summary = report.summary
    several = len(report.processes) > 1
    if "the heap" not in report.unchecked:
        estimated = f"Estimated from a sample every {size(summary.sample_bytes or 0)}: "
        blocks = f" in {counted(summary.live_count, 'block')}" if summary.live_count else ""
        yield (
            f"{estimated if summary.sample_bytes else ''}"
            f"{counted(summary.allocations, 'allocation')}, {counted(summary.frees, 'free')}; "
            f"peak {size(summary.peak_bytes)}{' in one process' * several}; "
            f"live {size(summary.live_bytes)}{blocks}{', over all' * several}"
        )
    allocators = {name: None for process in report.processes for name in process.allocators}
    processes = counted(len(report.processes), "process", "processes")
    yield f"Traced {', '.join(allocators) or 'the program'} with the {report.source}" + (
        f", in {processes}" if several else ""
    )
    if summary.lost_events:
        yield f"Lost {counted(summary.lost_events, 'event')}"
    if (growth := summary.process_growth_per_hour) is not None:
        explained = size(summary.explained_growth_per_hour or 0)
        yield f"Process memory grows by {size(growth)} an hour; the sites explain {explained}"
    if summary.system_leaks:
        yield (
            f"System programs lost {size(summary.system_leak_bytes)} in "
            f"{counted(summary.system_leaks, 'block')}: no findings without --all-children"
        )


def peak_tells_more(report: Report) -> bool:
    """A program that has cleaned up has little live memory to show."""
    return (
        report.mode not in ("sample", "attach", "inject")
        and report.summary.live_bytes * 2 < report.summary.peak_bytes
        and any(site.peak_bytes for site in report.sites)
    )


def largest_sites(report: Report, most: int) -> tuple[str, list[tuple[int, Site, str]]]:
    """A title, and the sites with their bytes and names."""
    at_peak = peak_tells_more(report)
    held = ((site.peak_bytes if at_peak else site.live_bytes, site) for site in report.sites)
    largest = heapq.nlargest(most, (pair for pair in held if pair[0]), key=lambda pair: pair[0])
    names = _site_names([site for _, site in largest], report.directory)
    rows = [(*pair, name) for pair, name in zip(largest, names, strict=True)]
    return "Most memory at the peak" if at_peak else "Most live memory", rows


def trend(site: Site) -> str:
    rate = site.growth_per_hour
    shown = rate and site.verdict in ("growing", "too-early", "lost")
    return (site.verdict or "") + (f" {'+' * (rate > 0)}{size(rate)}/h" if rate and shown else "")


def _site_names(sites: list[Site], directory: str) -> list[str]:
    """Those that share a line, as a wrapper of malloc makes them, get the caller that differs."""
    names = [site_name(site, directory) for site in sites]
    callers = [_callers(site, directory) for site in sites]

    def told_apart(name: str, own: list[str]) -> str:
        others = [c for n, c in zip(names, callers, strict=True) if n == name and c != own]
        for depth, caller in enumerate(own if others else ()):
            if not (others := [other for other in others if other[depth : depth + 1] == [caller]]):
                return f"{name} < {'... < ' * bool(depth)}{caller}"
        return name

    return list(map(told_apart, names, callers))


def _callers(site: Site, directory: str) -> list[str]:
    start = frames.headline(site.stack)
    outer = site.stack[site.stack.index(start) + 1 :] if start else ()
    return [frames.describe(frame, directory) for frame in outer]


def site_name(site: Site, directory: str) -> str:
    """The allocating line, and the library call that it made if that is not the allocator."""
    frame = frames.headline(site.stack)
    return frames.describe(frame, directory) + frames.through(site.stack, frame)
