"""An error that a program made, before its stacks have names."""

from dataclasses import dataclass
from typing import Literal

from memtrace.report.model import Kind, Region

NO_SITE = 0


@dataclass(kw_only=True)
class Fault:
    kind: Kind
    # Site numbers.
    allocated: int = NO_SITE
    freed: int = NO_SITE
    detected: int = NO_SITE
    address: int | None = None
    block_size: int | None = None
    offset: int | None = None
    access: Literal["read", "write"] | None = None
    at_access: bool = False  # `detected` is the faulting instruction itself
    region: Region | None = None  # the tracer fills it in for an invalid free
    thread: int | None = None
    time: int | None = None  # nanoseconds of CLOCK_MONOTONIC
    note: str | None = None
    count: int = 1
    doubtful: bool = False  # a free of a pointer that may be a block from before tracing
