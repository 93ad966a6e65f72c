"""What the user asked of `sample`, beyond the settings of every run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    sample_bytes: int = 512 * 1024
    window: float = 600.0  # seconds, like the next two
    interval: float = 60.0
    duration: float | None = None
    listen: tuple[str, int] | None = None
