"""Uprobes on every allocator that a process has loaded."""

from collections.abc import Sequence

from memtrace.binary.allocators import Allocator, Function, find_allocators, mapping_functions
from memtrace.binary.elf import ElfFile
from memtrace.binary.placement import probe_site, return_sites
from memtrace.binary.signatures import CustomAllocator
from memtrace.capture.gate.integrity import restore_and_check
from memtrace.capture.image import Image
from memtrace.capture.probes import features, layout
from memtrace.capture.probes.layout import Place, SlotFlag
from memtrace.capture.probes.links import ProbeSet
from memtrace.capture.probes.program import Program
from memtrace.capture.probes.reader import RingSource, Watch
from memtrace.capture.source import UntraceableError
from memtrace.process import procfs
from memtrace.process.keeper.client import Keeper
from memtrace.process.keeper.messages import HOLD_SIGNAL

NO_ALLOCATOR = (
    "no allocator was found in it; keep its symbols, or name its functions in --allocator"
)


class ProbeSource(RingSource):
    name = "probes"
    needs_allocator = True  # otherwise a program without one is traced, with a gap
    unchecked = ("out-of-bounds access", "use after free", "mismatched free")

    def __init__(
        self,
        program: Program,
        keeper: Keeper,
        flags: SlotFlag,
        custom: Sequence[CustomAllocator] = (),
        mappings: bool = False,
    ) -> None:
        super().__init__(program, keeper, flags)
        self._custom = tuple(custom)
        self._mappings = mappings
        self._plans: dict[ElfFile, tuple[list[Allocator], list[ProbeSet]]] = {}

    def begin(self, image: Image) -> None:
        if procfs.status(image.pid).get("Seccomp", "0") != "0":
            _require_safe_return_probes()
        if image.origin == "attach" and image.parent is None:
            found = [each for module in image.modules for each in self._plan(module.elf)[0]]
            restore_and_check(self.keeper, image, found)
        with self.starting(image) as watch:
            if not watch.links.sets:
                image.allocators.clear()
                self._probe_new_modules(watch)
                self.probe_loader(watch)
            still_loading = image.loader and len(image.modules) <= 3
            if self.needs_allocator and not image.allocators and not still_loading:
                raise UntraceableError(NO_ALLOCATOR)

    def on_libraries(self, watch: Watch, thread: int) -> None:
        super().on_libraries(watch, thread)
        image = watch.ids.image
        had_one = bool(image.allocators)
        try:
            found = self._probe_new_modules(watch)
        except UntraceableError as error:
            image.gaps.append(f"an allocator was not traced: {error}")
            self._count_loss(watch)
            return
        blocked = int(procfs.status(thread).get("SigBlk", "0"), 16) >> HOLD_SIGNAL - 1 & 1
        if found and had_one and blocked:  # the thread went on, and may have used it already
            self._count_loss(watch)

    def _count_loss(self, watch: Watch) -> None:
        self.program.slots["lost"][watch.slot] += 1

    def _probe_new_modules(self, watch: Watch) -> bool:
        image = watch.ids.image
        probed = {allocator.elf for allocator in image.allocators}
        found = False
        for elf in {module.elf for module in image.modules} - probed:
            allocators, probe_sets = self._plan(elf)
            for probes in probe_sets:
                self.probe(watch, probes)
            image.allocators += allocators
            found |= bool(allocators)
        return found

    def _plan(self, elf: ElfFile) -> tuple[list[Allocator], list[ProbeSet]]:
        if elf not in self._plans:
            allocators = find_allocators(elf, self._custom)
            functions = [function for allocator in allocators for function in allocator.functions]
            if self._mappings and allocators:
                functions += mapping_functions(elf)
            self._plans[elf] = allocators, self._probe_sets(elf, functions) if functions else []
        return self._plans[elf]

    def _probe_sets(self, elf: ElfFile, functions: list[Function]) -> list[ProbeSet]:
        plain, returns = {}, {}
        for function in functions:
            offset = elf.file_offset(probe_site(elf, function))
            plain[offset] = layout.entry_cookie(function, self.walks.function_number(function.name))
            if function.throws:  # an exception cannot pass a return probe
                for site in return_sites(elf, function):
                    cookie = layout.return_cookie(Place.AT_RET_INSTRUCTION)
                    plain.setdefault(elf.file_offset(site), cookie)
            elif layout.awaits_return(function):
                returns[offset] = layout.return_cookie(Place.AFTER_RETURN)
        return [ProbeSet(elf.descriptor, plain, False), ProbeSet(elf.descriptor, returns, True)]


def _require_safe_return_probes() -> None:
    if features.seccomp_kills_return_probes():
        raise UntraceableError(
            "it has a seccomp filter, and this kernel's return probes would get it killed; "
            "update the kernel, or use --guard"
        )
