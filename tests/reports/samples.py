"""Reports made by hand, for what a real run does not give on demand."""

import random
from typing import get_args

from msgspec.structs import replace

from memtrace.report.model import (
    CUT,
    Dependent,
    Descriptor,
    Difference,
    Finding,
    Frame,
    Holder,
    Kind,
    Process,
    Report,
    Site,
    Stacks,
    Summary,
    Timeline,
)

PROJECT = "/home/student/project"
LIBC = "/usr/lib/x86_64-linux-gnu/libc.so.6"
START = (Frame("__libc_start_main", None, None, LIBC, 0x27305),)
HOSTILE = "<img src=x onerror=alert(1)></script>\"'&]]>{0}[a](b);\n\r\x1b[2J\x00\x9b\u202e\\xff"


def own(function, line, file="src/main.c", **fields):
    return Frame(function, f"{PROJECT}/{file}", line, f"{PROJECT}/app", 0x1000 + line, **fields)


def library(function, module=LIBC):
    return Frame(function, None, None, module, 0x500)


def stack(*frames):
    return (*frames, own("main", 90), *START)


def finding(kind, allocated=(), freed=(), detected=(), **fields):
    fields = {"pid": 7, "count": 1, "bytes": 32, "allocated_by": "malloc"} | fields
    return Finding(kind=kind, stacks=Stacks(allocated, freed, detected), **fields)


def site(frames, live=32, **fields):
    fields = {"live_count": 1, "allocations": 1} | fields
    return Site(live_bytes=live, stack=frames, **fields)


def report(*findings, **fields):
    fields = {"source": "probes", "complete": True, "directory": PROJECT} | fields
    return Report(findings=list(findings), **fields)


def every_kind(name="make_node"):
    """A finding of each kind, with `name` in every field that the target controls."""
    made = stack(library("strdup"), own(name, 10, f"src/{name}.c"))
    freed, used = stack(own("release", 20)), stack(own("use", 30))
    holder = Holder("global", name, [made[1], None])
    extras = {
        "leak": {"dependents": [Dependent(3, 96, stack(own("child", 40)))], "contents": "6869ff"},
        "growth": {"holder": holder, "growth_per_hour": 5e6},
        "double-free": {"freed": freed, "detected": used, "thread": 8, "time": 0.5},
        "invalid-free": {"detected": used, "region": "block", "offset": 8, "note": name},
        "mismatched-free": {"detected": used, "allocated_by": "_Znam", "released_by": "_ZdlPv"},
        "overflow": {"detected": used, "offset": 32, "access": "read", "at_access": True},
        "underflow": {"detected": freed, "offset": -1, "access": "write"},
        "use-after-free": {"freed": freed, "offset": 4, "address": 0x5000},
        "uninitialized": {"difference": Difference(name, name, "b", 4, 8)},
        "fd-leak": {
            "path": name,
            "descriptors": [Descriptor(5, 2, 1.5, name)],
            "growth_per_hour": 60.0,
            "seconds_to_limit": 36000.0,
        },
        "limit": {"detected": made},
        "still-reachable": {"holder": holder},
    }
    return report(
        *(
            finding(kind, made, block_size=32, program=f"/bin/{name}", **extras.get(kind, {}))
            for kind in get_args(Kind)
        ),
        complete=False,
        gaps=[name],
        notes=[name],
        summary=Summary(allocations=12, frees=1, live_bytes=4196, peak_bytes=5000, live_count=11),
        sites=[
            site(made, 4096, allocations=2, peak_bytes=10, holder=holder, verdict="growing"),
            site((*used[:1], CUT), 100, allocations=10, peak_bytes=4990, leaked_bytes=100),
        ],
        processes=[Process(pid=7, program=name, allocators=[name]), Process(pid=8, program="b")],
        timeline=Timeline([0.0, 1.0, 2.0], [0, 5000, 4196], {0: [0, 10, 4096]}),
        excerpts={made[1].file: {9: "{", 10: f"\tchar *p = strdup({name});", 11: "}"}},
    )


def large(sites, findings=0, depth=24, padding=0):
    """Distinct stacks through 3,000 calls, with the first sites leaking."""
    chance = random.Random(1)
    calls = [
        own(f"app::Part<int>::step{n}{'<' * padding}(int)", n + 1, f"src/part{n % 50}.cpp")
        for n in range(3000)
    ]
    trunks = [tuple(chance.choices(calls, k=depth - 6)) for _ in range(200)]
    stacks = [stack(*chance.choices(calls, k=4), *chance.choice(trunks)) for _ in range(sites)]
    sizes = [int(chance.paretovariate(1) * 64) for _ in stacks]
    leaks = [finding("leak", stacks[n], bytes=sizes[n]) for n in range(findings)]
    return replace(
        report(*leaks),
        sites=[site(*pair, peak_bytes=pair[1]) for pair in zip(stacks, sizes, strict=True)],
        summary=Summary(allocations=sites, live_bytes=sum(sizes), peak_bytes=sum(sizes)),
    )
