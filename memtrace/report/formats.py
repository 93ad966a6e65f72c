"""The formats of a report. Each is a module with `render(report) -> bytes`, loaded on use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memtrace.report.model import Report

FORMATS = {
    "text": "plain text",
    "json": "JSON, which `memtrace report` and `memtrace diff` read",
    "html": "one HTML page",
    "sarif": "SARIF 2.1.0",
    "junit": "JUnit XML",
    "pprof": "a pprof heap profile",
    "folded": "folded stacks",
}
# What a flame graph can show, and the field of a site that holds it.
WEIGHTS = {
    "live": "live_bytes",
    "peak": "peak_bytes",
    "leaked": "leaked_bytes",
    "allocations": "allocations",
}


def render(name: str, report: "Report") -> bytes:
    rendered: bytes = import_module(f"memtrace.report.{name}").render(report)
    return rendered
