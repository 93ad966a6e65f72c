"""What the tracer asks of a source of events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal

from memtrace.analysis.events import Events
from memtrace.capture.image import Image
from memtrace.errors import MemtraceError


class UntraceableError(MemtraceError):
    """From `begin`. It ends the run if the user named this process, and is a gap otherwise."""


class Source(ABC):
    name: Literal["probes", "guard", "gate"]
    unchecked: tuple[str, ...] = ("out-of-bounds access", "use after free")
    judges_frees = True  # whether the table is to find bad frees in these events
    sees_every_block = True  # false for a sampler
    sees_descriptors = False  # otherwise --fds watches the system calls
    takes_earlier_blocks = False  # whether an attach learns of the blocks from before it
    # Seconds between drains.
    drain_when_idle = 0.02
    drain_when_busy = 0.005
    hint_when_busy = ""  # what to tell a user whose program it slows badly
    hint_when_forking = ""  # and one whose program starts many processes

    gaps: Sequence[str] = ()  # those of no one image; read after `close`

    @property
    def wake_on(self) -> tuple[int, ...]:
        """Descriptors that are readable when a drain is due."""
        return ()

    @abstractmethod
    def begin(self, image: Image) -> None:
        """Start capturing. The process is stopped, unless the image's origin is "attach"."""

    @abstractmethod
    def drain(self) -> Iterator[tuple[Image, Events]]:
        """Every event that was written before this call, in causal order for each image."""

    def share(self, image: Image, pid: int) -> None:  # noqa: B027
        """A stopped vfork child is about to run in this image."""

    def unshare(self, pid: int) -> None:  # noqa: B027
        """That child has called exec or has exited."""

    def move_anchor(self, image: Image) -> bool:
        """The thread that Keeper.choose_anchor gave is exiting. False if calls went unseen."""
        return True

    def before_scan(self, image: Image) -> None:  # noqa: B027
        """The process is stopped, and its events have been drained."""

    def end(self, image: Image, running: bool) -> None:  # noqa: B027
        """Stop capturing. If the image is still `running`, the keeper still traces it."""

    def close(self) -> None:  # noqa: B027
        """Every image has ended."""
