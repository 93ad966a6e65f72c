"""The saved form of a run: symbolized and self-contained.

Every string here may come from the target. It is valid Unicode (undecodable bytes are backslash
escapes) but may hold any character, so each format escapes it.
"""

from typing import Literal

from msgspec import Struct, field

FORMAT = 1

Kind = Literal[
    "leak",
    "indirect-leak",
    "growth",
    "double-free",
    "invalid-free",
    "mismatched-free",
    "overflow",
    "underflow",
    "use-after-free",
    "uninitialized",
    "fd-leak",
    "limit",
    "still-reachable",
]
Verdict = Literal["lost", "growing", "plateau", "churn", "too-early"]
Region = Literal["stack", "global", "block", "unknown"]


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    function: str | None
    file: str | None
    line: int | None
    module: str | None
    offset: int | None  # the call's address in the module, as addr2line takes it
    symbol: str | None = None  # the mangled name, where it differs from `function`
    inlined: bool = False  # this call was inlined into the next frame
    cut: bool = False  # no real frame: the stack went on beyond the one before


CUT = Frame(None, None, None, None, None, cut=True)
Stack = tuple[Frame, ...]


class Stacks(Struct, frozen=True):
    allocated: Stack = ()
    freed: Stack = ()
    detected: Stack = ()


class Holder(Struct, omit_defaults=True):
    """Why a site's blocks are reachable: a root, then the blocks on the way from it."""

    root: Literal["global", "stack", "register", "memory"]
    name: str  # the variable, the thread or the mapping
    through: list[Frame | None] = []  # where each block on the way was allocated


class Dependent(Struct):
    """Blocks of one site that only a leaked block points to, directly or not."""

    count: int
    bytes: int
    stack: Stack


class Difference(Struct):
    """What changed when a block's unset bytes did."""

    channel: str  # "stdout", "stderr", "exit status" or a compared file
    first: str
    second: str
    start: int  # the bytes of the block that matter, `end` excluded
    end: int


class Descriptor(Struct, omit_defaults=True):
    number: int
    serial: int
    opened: float  # seconds since tracing began
    path: str


class Finding(Struct, kw_only=True):
    kind: Kind
    pid: int
    count: int
    bytes: int
    probable: bool = False
    stacks: Stacks
    program: str = ""
    # Stacks leave the allocator out. These are its symbols, such as malloc, _Znam or _ZdlPv.
    allocated_by: str | None = None
    released_by: str | None = None
    # Where `count` is above 1, these describe the first occurrence.
    address: int | None = None
    block_size: int | None = None
    offset: int | None = None  # from the block's start; negative before it
    access: Literal["read", "write"] | None = None
    at_access: bool = False  # `detected` is the bad access itself, not the check that came upon it
    region: Region | None = None  # what an invalid free pointed at
    thread: int | None = None
    time: float | None = None  # seconds since tracing began
    note: str | None = None  # one more fact: the global's name, the limit that was passed
    contents: str | None = None  # the first bytes in hex, only with --contents
    dependents: list[Dependent] = []
    holder: Holder | None = None
    difference: Difference | None = None
    growth_per_hour: float | None = None  # bytes, or descriptors for an fd-leak
    path: str | None = None
    descriptors: list[Descriptor] = []
    seconds_to_limit: float | None = None


class Site(Struct, kw_only=True, omit_defaults=True):
    live_bytes: int
    live_count: int
    allocations: int
    stack: Stack
    allocated_bytes: int = 0
    peak_bytes: int = 0  # held when the whole heap was at its peak
    leaked_bytes: int = 0
    allocated_by: str | None = None
    holder: Holder | None = None
    verdict: Verdict | None = None
    error_bytes: int | None = None  # half the 95% interval around live_bytes
    growth_per_hour: float | None = None


class Summary(Struct, kw_only=True):
    allocations: int = 0
    frees: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0
    lost_events: int = 0
    live_count: int = 0
    seconds: float = 0.0
    suppressed: int = 0
    system_leaks: int = 0  # blocks lost by child programs under /usr and /bin: no findings
    system_leak_bytes: int = 0
    sample_bytes: int | None = None
    process_growth_per_hour: float | None = None  # of the processes' own memory, under `sample`
    explained_growth_per_hour: float | None = None  # the part that the sites account for


class Process(Struct, kw_only=True):
    pid: int
    program: str
    arguments: list[str] = []
    allocators: list[str] = []
    exit_status: int | None = None  # 128+N for signal N; None while it runs, or after exec
    scanned: bool = False


class Timeline(Struct):
    """Live bytes over time, in a bounded number of points."""

    seconds: list[float] = []
    live_bytes: list[int] = []
    sites: dict[int, list[int]] = {}  # the same for the largest sites, by index into Report.sites


class Report(Struct, kw_only=True):
    format: int = FORMAT
    source: Literal["probes", "guard", "gate"]
    mode: Literal["run", "fence", "attach", "inject", "sample", "uninit"] = "run"
    complete: bool
    gaps: list[str] = []
    notes: list[str] = []  # worth knowing, but the check is complete all the same
    unchecked: list[str] = []  # what this mode cannot see, such as "out-of-bounds access"
    summary: Summary = field(default_factory=Summary)
    findings: list[Finding] = []
    sites: list[Site] = []
    processes: list[Process] = []
    timeline: Timeline = field(default_factory=Timeline)
    directory: str = ""  # where memtrace ran, for relative paths
    excerpts: dict[str, dict[int, str]] = {}  # source text by file and line
    repository: str = ""  # the root of the git checkout around `directory`, or `directory`
    fail_on: list[str] | None = None  # the kinds that changed the exit status; None is all
    debug_packages: dict[str, str] = {}  # by module, where a finding lacks source lines

    def source_line(self, frame: Frame) -> str | None:
        return self.excerpts.get(frame.file or "", {}).get(frame.line or 0)
