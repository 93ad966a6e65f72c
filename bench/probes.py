"""Uprobes on every call: against the cheapest probes there can be, memleak and Valgrind."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.timing import Row, churn, medians, memleak, memtrace, seconds
from memtrace.binary.allocators import find_allocators
from memtrace.binary.elf import ElfFile
from memtrace.binary.placement import probe_site
from memtrace.capture.probes import features, kernel
from tests import harness

PAIRS = 200_000


def floor(depth: int) -> float:
    """Empty probes at malloc, its return and free, each on the instruction that traps fastest."""
    multi = features.has_multi_links()
    kind = kernel.AttachType.UPROBE_MULTI if multi else kernel.AttachType.DEFAULT
    with ExitStack() as descriptors:
        program = features.trivial_program(kind)
        descriptors.callback(os.close, program)

        def attach(pid: int) -> None:
            path = re.findall(r"/\S+/libc\.so\.6", Path(f"/proc/{pid}/maps").read_text())[0]
            libc = ElfFile.open(path)
            functions = {each.name: each for each in find_allocators(libc)[0].functions}
            for name, returns in (("malloc", False), ("malloc", True), ("free", False)):
                offset = libc.file_offset(probe_site(libc, functions[name]))
                if multi:
                    link = kernel.link_uprobes(program, path, {offset: 0}, pid, returns)
                else:
                    link = kernel.link_perf_uprobe(program, path, offset, 0, pid, returns)
                descriptors.callback(os.close, link)

        return churn(PAIRS, depth, attach=attach)


def measure() -> Iterator[Row]:
    for depth, most, least in ((0, 1.3, 1.5), (16, 1.5, 1.4)):
        cost = medians(
            {
                "memtrace": partial(churn, PAIRS, depth, attach=memtrace("attach")),
                "floor": partial(floor, depth),
                "memleak": partial(churn, PAIRS // 2, depth, attach=memleak()),
            },
            repeats=9,  # the cost of a trap varies by a fifth from one run to the next
        )
        row = partial(Row, f"churn.c attached, depth {depth}", cost["memtrace"], "ns/pair")
        yield row(("empty probes", cost["floor"]), at_most=most)
        yield row(("memleak", cost["memleak"]), at_least=least, speedup=True)

    start_up = medians(
        {
            "memtrace": partial(seconds, *harness.MEMTRACE, "run", "--no-guard", "--", "/bin/true"),
            "valgrind": partial(seconds, harness.need("valgrind"), "/bin/true"),
        },
        repeats=7,
    )
    peer = ("Valgrind", start_up["valgrind"])
    yield Row("memtrace -- /bin/true", start_up["memtrace"], "s", peer, at_most=2.5)
