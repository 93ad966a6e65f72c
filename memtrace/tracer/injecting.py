"""`attach --inject`."""

from collections.abc import Sequence

from memtrace.binary.signatures import parse_custom
from memtrace.capture.gate.inject import InjectSource
from memtrace.errors import MemtraceError
from memtrace.process.keeper.client import Keeper
from memtrace.tracer import attach
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings
from memtrace.tracer.tracer import Tracer


def attach_with_inject(
    pids: Sequence[int], duration: float | None, settings: Settings, output: Output
) -> int:
    if settings.mmap:
        raise MemtraceError("--inject does not trace mappings; leave out --mmap or --inject")
    custom = [parse_custom(text) for text in settings.allocators]
    keeper = Keeper(settings.max_pause)

    def make_tracer() -> Tracer:
        return Tracer(InjectSource(keeper, custom, settings.depth), keeper, output, settings)

    return attach.attach(keeper, pids, duration, make_tracer, "inject")
