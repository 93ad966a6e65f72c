"""`run` and `attach` on eBPF uprobes."""

from collections.abc import Sequence

from memtrace.capture.probes.compiler import Compilation
from memtrace.capture.probes.features import require_probes
from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.spawn import Command
from memtrace.tracer import attach, launch
from memtrace.tracer.output import Output
from memtrace.tracer.settings import Settings


class _Probing:
    """Raises NoProbesError before any process is touched."""

    def __init__(self, settings: Settings, output: Output, patient: bool) -> None:
        require_probes()
        compilation = Compilation("heap.c", ["on_probe"], settings.depth)
        # These take as long as the compiler, so they run beside it.
        from memtrace.binary.signatures import parse_custom
        from memtrace.capture.probes.layout import SlotFlag
        from memtrace.capture.probes.program import Program
        from memtrace.capture.probes.source import ProbeSource
        from memtrace.tracer.tracer import Tracer

        custom = [parse_custom(text) for text in settings.allocators]
        program = Program(compilation)
        self.keeper = (
            Keeper(overloaded=program.is_overloaded) if patient else Keeper(settings.max_pause)
        )
        flags = SlotFlag.PATIENT if patient else SlotFlag.ENABLED
        flags |= SlotFlag.HOLDS_FREES if settings.gdb else 0
        if not settings.heap:
            from memtrace.capture.probes.descriptors import LoaderSource

            loader = LoaderSource(program, self.keeper, flags)
            self.tracer = Tracer(loader, self.keeper, output, settings)
            return
        source = ProbeSource(program, self.keeper, flags, custom, settings.mmap)
        source.needs_allocator = not settings.fds
        source.hint_when_busy = (
            "--guard is many times faster"
            if patient
            else "`attach --inject` is many times faster, and `sample` costs almost nothing"
        )
        if not program.multi:
            source.hint_when_forking = (
                "this kernel is slow to remove each process's probes; "
                f"{'--guard' if patient else '--inject'} has no such cost"
            )
        self.tracer = Tracer(source, self.keeper, output, settings)


def run_with_probes(command: Command, settings: Settings, output: Output) -> int:
    probing = _Probing(settings, output, patient=True)
    command = command._replace(needs_ptrace=True)
    return launch.run(probing.keeper, command, lambda _: probing.tracer)


def attach_with_probes(
    pids: Sequence[int], duration: float | None, settings: Settings, output: Output
) -> int:
    probing = _Probing(settings, output, patient=False)
    return attach.attach(probing.keeper, pids, duration, lambda: probing.tracer)
