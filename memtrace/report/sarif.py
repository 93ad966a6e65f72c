"""SARIF 2.1.0, for code scanning."""

import os.path
from functools import cache
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import msgspec

from memtrace.report import explain, frames
from memtrace.report.identity import fingerprints
from memtrace.report.kinds import KINDS
from memtrace.report.model import Finding, Frame, Report, Stack
from memtrace.report.verdict import fails
from memtrace.report.wording import printable

SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
ROOT = "SRCROOT"
Json = dict[str, Any]

# Brackets would make a link in a viewer, and braces a placeholder.
_PLAIN = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


def render(report: Report) -> bytes:
    writer = _Writer(report)
    notices = [("warning", gap) for gap in report.gaps] + [("note", note) for note in report.notes]
    run: Json = {
        "tool": {
            "driver": {
                "name": "memtrace",
                "version": version("memtrace"),
                "rules": list(map(_rule, KINDS)),
            }
        },
        "invocations": [
            {
                "executionSuccessful": report.complete,
                "toolExecutionNotifications": [
                    {"level": level, "message": _message(text)} for level, text in notices
                ],
            }
        ],
        "results": list(map(writer.result, report.findings, fingerprints(report))),
        "properties": {"suppressed": report.summary.suppressed, "unchecked": report.unchecked},
    }
    if writer.root:
        run["originalUriBaseIds"] = {ROOT: {"uri": f"file://{quote(writer.root.rstrip('/'))}/"}}
    return msgspec.json.encode({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}) + b"\n"


def _rule(kind: str) -> Json:
    info = KINDS[kind]
    return {
        "id": kind,
        "shortDescription": {"text": info.title.capitalize()},
        "help": {"text": info.remedy},
        "properties": {"tags": ["memory", f"external/cwe/cwe-{info.weakness}"]},
    }


def _message(text: str) -> Json:
    return {"text": printable(text).translate(_PLAIN)}


class _Writer:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.root = report.repository or report.directory
        self._location = cache(self._new_location)
        # Encoded once, since a few frames make up most stacks.
        self._stack_frame = cache(
            lambda frame: msgspec.Raw(msgspec.json.encode({"location": self._location(frame)}))
        )

    def result(self, finding: Finding, fingerprint: str) -> Json:
        directory = self.report.directory
        facts = [fact.rstrip(".") + "." for fact in explain.facts(finding, directory)]
        words = [explain.sentence(finding), *facts, explain.remedy(finding)]
        stacks = explain.labelled_stacks(finding)
        return {
            "ruleId": finding.kind,
            "level": "error" if fails(finding, self.report) else "warning",
            "message": _message(f"{' '.join(words)} Seen in {explain.process(finding)}."),
            "locations": self._anchor(frames.main_stack(finding)),
            "relatedLocations": [
                place | {"id": number, "message": {"text": f"{label} here"}}
                for number, (label, stack) in enumerate(stacks if len(stacks) > 1 else ())
                for place in self._anchor(stack)
            ],
            "stacks": [
                {"message": {"text": label}, "frames": list(map(self._stack_frame, stack))}
                for label, stack in stacks
            ],
            "occurrenceCount": max(finding.count, 1),
            "partialFingerprints": {"memtrace/v1": fingerprint},
            "properties": {"bytes": finding.bytes, "pid": finding.pid, "program": finding.program},
        }

    def _anchor(self, stack: Stack) -> list[Json]:
        """A viewer can mark only a line of the repository, so the first of those is best."""
        places = map(self._location, frames.own_lines(stack))
        inside = (p for p in places if "uriBaseId" in p["physicalLocation"]["artifactLocation"])
        if place := next(inside, None):
            return [place]
        return [self._location(frame)] if (frame := frames.headline(stack)) else []

    def _new_location(self, frame: Frame) -> Json:
        name = printable(frames.full_name(frame))
        location: Json = {"logicalLocations": [{"fullyQualifiedName": name, "kind": "function"}]}
        if path := frame.file or frame.module:
            physical = location["physicalLocation"] = {
                "artifactLocation": self._artifact(path, frame)
            }
            if frame.file and frame.line:
                physical["region"] = {"startLine": frame.line}
                if text := self.report.source_line(frame):
                    physical["region"]["snippet"] = {"text": text}
        return location

    def _artifact(self, path: str, frame: Frame) -> Json:
        if frames.is_own(frame):
            path = os.path.normpath(os.path.join(self.report.directory, path))  # noqa: PTH118
        if (inner := frames.relative(path, self.root)) != path:
            return {"uri": quote(inner), "uriBaseId": ROOT}
        return {"uri": ("file://" if path.startswith("/") else "") + quote(path)}
