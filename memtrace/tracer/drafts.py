"""Findings whose stacks are still site numbers. Naming frames is slow, so it comes last."""

from dataclasses import dataclass, field

from memtrace.analysis.faults import NO_SITE, Fault
from memtrace.capture.image import Image
from memtrace.report.model import Finding, Holder, Kind, Stacks
from memtrace.tracer.coverage import is_partial


@dataclass
class HolderDraft:
    holder: Holder
    through: list[int]


@dataclass
class Draft:
    finding: Finding
    allocated: int = NO_SITE
    freed: int = NO_SITE
    detected: int = NO_SITE
    dependents: dict[int, tuple[int, int]] = field(default_factory=dict)  # count and bytes by site
    holder: HolderDraft | None = None


def blank_finding(image: Image, kind: Kind, count: int, size: int) -> Finding:
    return Finding(
        kind=kind,
        pid=image.pid,
        program=image.program,
        count=count,
        bytes=size,
        probable=is_partial(image),
        stacks=Stacks(),
    )


def draft_of_fault(image: Image, fault: Fault, began: int) -> Draft:
    finding = blank_finding(image, fault.kind, fault.count, fault.count * (fault.block_size or 0))
    for name in (
        "address",
        "block_size",
        "offset",
        "access",
        "at_access",
        "region",
        "thread",
        "note",
    ):
        setattr(finding, name, getattr(fault, name))
    if fault.time is not None:
        finding.time = seconds_since(began, fault.time)
    return Draft(finding, fault.allocated, fault.freed, fault.detected)


def seconds_since(began: int, time: int) -> float:
    return round(max(0, time - began) / 1e9, 6)
