"""The event that every source yields: the numpy twin of bpf/event.h."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class EventKind(IntEnum):
    ALLOCATE = 1
    FREE = 2
    RESIZE_BEGIN = 3
    RESIZE_END = 4
    RESIZE_FAILED = 5
    LOSS = 6
    LIBRARIES = 7


class Family(IntEnum):
    MALLOC = 0
    NEW = 1
    NEW_ARRAY = 2
    DESCRIPTOR = 3
    POOL = 4
    MAPPING = 5


# By the time that a batch reaches the table, `time` is in nanoseconds of CLOCK_MONOTONIC and
# `stack` is a site number from the StackTable.
EVENT = np.dtype(
    [
        ("time", "u8"),
        ("address", "u8"),
        ("size", "u8"),
        ("stack", "u8"),
        ("thread", "u4"),
        ("kind", "u1"),
        ("family", "u1"),
        ("detail", "u2"),
    ]
)

Events = NDArray[np.void]


def loss_event(count: int) -> Events:
    event = np.zeros(1, EVENT)
    event["kind"], event["size"] = EventKind.LOSS, count
    return event
