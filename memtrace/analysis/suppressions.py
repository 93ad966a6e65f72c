"""Matching findings against suppressions.

All entries run side by side as one automaton, with a bit for each line of each entry, so a stack
is walked once however many entries there are.
"""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from msgspec.structs import replace

from memtrace.report import frames
from memtrace.report.model import Finding, Frame, Report, Stack
from memtrace.report.supp import ANY_FRAMES, Entry, View, origin

# Valgrind's stacks begin in its own allocator, where some functions are built on others.
_VALGRIND_ALLOCATOR = "/usr/libexec/valgrind/vgpreload_memcheck-amd64-linux.so"
_BUILT_ON = {
    "realloc": "malloc",
    "reallocarray": "realloc",
    "posix_memalign": "memalign",
    "aligned_alloc": "memalign",
    "valloc": "memalign",
}
_ALLOCATORS = ("malloc", "calloc", "realloc", "memalign", "_Znwm", "_Znam")
_NEW = {
    f"{operator}{aligned}{nothrow}"
    for operator in ("_Znwm", "_Znam")
    for aligned in ("", "St11align_val_t")
    for nothrow in ("", "RKSt9nothrow_t")
}
_RELEASERS = ("free", "realloc", "_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm")
_OPERATORS = {"_Znw": "operator new", "_Zna": "operator new[]"}


class _Globs:
    """The patterns for one field of a frame. `bits(text)` are those that match."""

    def __init__(self) -> None:
        self._exact: dict[str, int] = defaultdict(int)
        self._wild: dict[str, int] = defaultdict(int)
        self._compile = cache(lambda glob: re.compile(fnmatch.translate(glob)))
        self.bits = cache(self._bits)

    def add(self, glob: str, bit: int) -> None:
        (self._wild if {"*", "?", "["} & set(glob) else self._exact)[glob] |= bit

    def _bits(self, text: str) -> int:
        matched = (bits for glob, bits in self._wild.items() if self._compile(glob).match(text))
        return self._exact.get(text, 0) | sum(matched)


class Suppressions:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._globs: dict[str, _Globs] = defaultdict(_Globs)
        self._starts: dict[tuple[str, View], int] = defaultdict(int)
        self._loops = 0  # the lines that a "..." stands before
        self._ends = 0
        self._frame_bits = cache(self._matching_lines)
        bit = 1
        for entry in dict.fromkeys(entries):
            for kind in entry.kinds:
                self._starts[kind, entry.view] |= bit
            for pattern in entry.patterns:
                if pattern == ANY_FRAMES:
                    self._loops |= bit
                    continue
                self._globs[pattern.field].add(pattern.glob, bit)
                bit <<= 1
            self._ends |= bit
            bit <<= 1

    def matches(self, finding: Finding) -> bool:
        return any(
            self._accepts(start, stack)
            for view in ("allocation", "release", "access", "origin")
            if (start := self._starts.get((finding.kind, view)))
            for stack in _stacks(finding, view)
        )

    def apply(self, report: Report) -> Report:
        kept: list[Finding] = []
        dropped: list[Finding] = []
        for finding in report.findings:
            (dropped if self.matches(finding) else kept).append(finding)
        kept = list(_without_dependents(kept, dropped))
        count = report.summary.suppressed + len(report.findings) - len(kept)
        return replace(report, findings=kept, summary=replace(report.summary, suppressed=count))

    def _accepts(self, state: int, stack: Iterable[Frame]) -> bool:
        for frame in stack:
            state = (state & self._frame_bits(frame)) << 1 | state & self._loops
            if state & self._ends:
                return True
            if not state:
                break
        return False

    def _matching_lines(self, frame: Frame) -> int:
        if frame.cut:
            return 0
        bits = 0
        for field, texts in _spellings(frame).items():
            for text in filter(None, texts):
                bits |= self._globs[field].bits(text)
        return bits


def _spellings(frame: Frame) -> dict[str, list[str | None]]:
    """What Valgrind or LeakSanitizer might call this frame, by the field of a pattern."""
    function, module, file = frame.function or "???", frame.module or "???", frame.file or "???"
    names = [frames.unversioned(name) for name in (function, frame.symbol or function)]
    if frame.inlined:
        names += ["UnknownInlinedFun", frames.bare_name(function)]
    if frames.is_runtime(frame):  # glibc has several names for a function
        names.append(re.sub(r"^(__GI_)?_*(libc_|IO_new_|IO_)?", "", names[0]))
    if frames.is_startup(frame):
        names.append("(below main)")
    files = [file, frames.base_name(file)]
    unmerged = re.sub(r"^/usr(?=/(lib|bin))", "", module)
    return {
        "fun": [*names],
        "obj": [module, unmerged],
        "src": [*files, *(f"{name}:{frame.line}" for name in files)],
        "any": [
            frame.function,
            frame.function and frames.shortened(function),
            frame.file,
            frame.module,
        ],
    }


def _stacks(finding: Finding, view: View) -> Iterator[Iterable[Frame]]:
    if view in ("origin", "access"):
        yield origin(finding) if view == "origin" else finding.stacks.detected
        return
    # The forms of new call one another, and delete jumps to free, so which one ran is not sure.
    if view == "allocation":
        symbol, stack = finding.allocated_by, finding.stacks.allocated
        names = {symbol} if symbol else {*_ALLOCATORS}
        names |= _NEW if names & _NEW else set()
    else:
        names, stack = {finding.released_by or "free", *_RELEASERS}, finding.stacks.detected
    for name in names:
        heads = [[name]]
        if inner := _BUILT_ON.get(name):
            heads += [[inner], [inner, name]]
        for head in heads:
            yield chain(map(_allocator_frame, head), stack)


def _allocator_frame(symbol: str) -> Frame:
    return Frame(_OPERATORS.get(symbol[:4], symbol), None, None, _VALGRIND_ALLOCATOR, None, symbol)


def _without_dependents(kept: list[Finding], dropped: list[Finding]) -> Iterator[Finding]:
    """What hangs only from a suppressed leak goes with it."""
    counts: Counter[Stack] = Counter()
    sizes: Counter[Stack] = Counter()
    for dependent in (each for finding in dropped for each in finding.dependents):
        counts[dependent.stack] += dependent.count
        sizes[dependent.stack] += dependent.bytes
    rootless = any(f.kind == "leak" for f in dropped) and not any(f.kind == "leak" for f in kept)
    for finding in kept:
        stack = finding.stacks.allocated
        if finding.kind != "indirect-leak":
            yield finding
        elif not rootless and finding.count > counts[stack]:
            count, size = finding.count - counts[stack], finding.bytes - sizes[stack]
            yield replace(finding, count=count, bytes=size)
