"""A sampling report as Prometheus metrics."""

import hashlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest

from memtrace.report import frames
from memtrace.report.model import Report, Site, Stack
from memtrace.report.wording import clipped, printable

MOST_SITES = 50
_LABEL_LENGTH = 160
_SITE_LABELS = ["site", "stack"]


@dataclass
class _Collector:
    report: Report

    def collect(self) -> list[Metric]:
        return [*_totals(self.report), *_findings(self.report), *_sites(self.report)]


def render(report: Report) -> bytes:
    return generate_latest(_Collector(report))


def _totals(report: Report) -> Iterator[Metric]:
    summary = report.summary
    running = sum(process.exit_status is None for process in report.processes)
    for name, description, value in (
        ("live_bytes", "Estimated bytes allocated and not yet freed.", summary.live_bytes),
        ("sample_interval_bytes", "Mean bytes between two samples.", summary.sample_bytes or 0),
        ("processes", "Processes being sampled.", running),
        ("complete", "1 unless a scan, an event or a process was missed.", report.complete),
        (
            "process_growth_bytes_per_second",
            "Growth of the processes' own memory.",
            _per_second(summary.process_growth_per_hour),
        ),
        (
            "explained_growth_bytes_per_second",
            "The part of that growth which the sites account for.",
            _per_second(summary.explained_growth_per_hour),
        ),
    ):
        yield GaugeMetricFamily(f"memtrace_{name}", description, value)
    yield CounterMetricFamily("memtrace_allocations", "Estimated allocations.", summary.allocations)
    yield CounterMetricFamily("memtrace_lost_events", "Samples dropped.", summary.lost_events)


def _findings(report: Report) -> Iterator[Metric]:
    counts = GaugeMetricFamily("memtrace_findings", "Findings by kind.", labels=["kind"])
    for kind in ("leak", "growth"):
        counts.add_metric([kind], sum(finding.kind == kind for finding in report.findings))
    yield counts
    sizes = GaugeMetricFamily(
        "memtrace_finding_bytes",
        "Estimated bytes of the largest findings.",
        labels=[*_SITE_LABELS, "kind", "probable"],
    )
    for finding in heapq.nlargest(MOST_SITES, report.findings, key=lambda each: each.bytes):
        labels = _labels(finding.stacks.allocated, finding.allocated_by)
        sizes.add_metric([*labels, finding.kind, str(finding.probable).lower()], finding.bytes)
    yield sizes


def _sites(report: Report) -> Iterator[Metric]:
    def importance(site: Site) -> tuple[bool, int]:
        return site.verdict in ("lost", "growing"), site.live_bytes

    def gauge(name: str, description: str, *more: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(
            f"memtrace_site_{name}", description, labels=[*_SITE_LABELS, *more]
        )

    live = gauge("live_bytes", "Estimated live bytes of the sites that matter most.")
    error = gauge("error_bytes", "Half the 95% interval around the live bytes.")
    growth = gauge("growth_bytes_per_second", "How fast the live bytes rise.")
    verdict = gauge("verdict", "Always 1; the label holds the verdict.", "verdict")
    for site in heapq.nlargest(MOST_SITES, report.sites, key=importance):
        if site.live_bytes:
            labels = _labels(site.stack, site.allocated_by)
            live.add_metric(labels, site.live_bytes)
            error.add_metric(labels, site.error_bytes or 0)
            growth.add_metric(labels, _per_second(site.growth_per_hour))
            verdict.add_metric([*labels, site.verdict or ""], 1)
    yield from (live, error, growth, verdict)


def _labels(stack: Stack, allocator: str | None) -> list[str]:
    """A name to read, and a key that is the same on every machine that runs the same build."""
    name = clipped(printable(frames.describe(frames.headline(stack), "")), _LABEL_LENGTH)
    places = [(frame.module, frame.offset) for frame in stack]
    return [name, hashlib.sha256(repr((allocator, places)).encode()).hexdigest()[:12]]


def _per_second(per_hour: float | None) -> float:
    return (per_hour or 0) / 3600
