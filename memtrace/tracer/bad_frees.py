"""Says what an invalid free pointed at."""

from memtrace.analysis.faults import Fault
from memtrace.capture.image import Image
from memtrace.process import procfs
from memtrace.process.mappings import Mapping, read_mappings
from memtrace.tracer.scanning.roots import is_on_a_stack
from memtrace.tracer.sites import variable_at


def confirm(image: Image, faults: list[Fault]) -> list[Fault]:
    """Fill in each invalid free's region. Drop the doubtful ones, unless it settles the doubt."""
    invalid = [fault for fault in faults if fault.kind == "invalid-free" and not fault.region]
    mappings = read_mappings(image.pid, procfs.live_thread(image.pid)) if invalid else []
    for fault in invalid:
        _place(image, mappings, fault)
    # Other allocators may be given any memory to manage, a global array too.
    plain = all(allocator.name in ("glibc", "musl") for allocator in image.allocators)
    # musl makes blocks of the slack around each library's data.
    impossible = (
        ("stack", "global") if [a.name for a in image.allocators] == ["glibc"] else ("stack",)
    )
    return [
        fault for fault in faults if not fault.doubtful or (plain and fault.region in impossible)
    ]


def _place(image: Image, mappings: list[Mapping], fault: Fault) -> None:
    address = fault.address or 0
    module = image.modules.find(address)
    if fault.block_size is not None:
        fault.region = "block"
    elif module:
        fault.region = "global"
        fault.note = variable_at(module, address)
    else:
        fault.region = "stack" if is_on_a_stack(image, mappings, address) else "unknown"
