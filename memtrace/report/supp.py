"""Suppression files: reading Valgrind's and LeakSanitizer's, and writing Valgrind's."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from memtrace.errors import MemtraceError
from memtrace.report import frames
from memtrace.report.kinds import KINDS
from memtrace.report.model import Finding, Frame, Report, Stack
from memtrace.report.wording import clipped, printable

LARGEST_FILE = 4 << 20
MOST_FRAMES = 24  # Valgrind reads no more

# Which stack of a finding an entry is about: the first two begin with the allocator's frame.
View = Literal["allocation", "release", "access", "origin"]


class Pattern(NamedTuple):
    field: str  # fun, obj, src, "any" for LeakSanitizer's, or "..." for any number of frames
    glob: str = ""  # for fnmatch


class Entry(NamedTuple):
    kinds: frozenset[str]
    view: View
    patterns: tuple[Pattern, ...]


ANY_FRAMES = Pattern("...")
# A pointer into a block makes it possibly lost for Valgrind, and reachable for memtrace.
_LEAK_KINDS = {
    "definite": {"leak"},
    "indirect": {"indirect-leak"},
    "possible": {"still-reachable"},
    "reachable": {"still-reachable", "growth"},
    "all": {"leak", "indirect-leak", "still-reachable", "growth"},
    "none": set(),
}
_LEAK_WORDS = {"leak": "definite", "indirect-leak": "indirect", "still-reachable": "reachable"}
_FREES = frozenset({"double-free", "invalid-free", "mismatched-free"})
_ACCESSES = frozenset({"overflow", "underflow", "use-after-free"})
_OTHER_MEMCHECK_TYPES = re.compile(
    r"Value\d+|Cond|Param|Jump|Overlap|CoreMem|User|Mempool|FishyValue|ReallocZero|UnsafeZeroSize"
    r"|Bad(Align|Size)|(Size|Align)Mismatch"
)
_OTHER_SANITIZERS = re.compile(
    r"interceptor_\w+|odr_violation|alloc_dealloc_mismatch|race(_top)?|thread|mutex|signal"
    r"|deadlock|called_from_lib|vptr(_check)?|alignment|bounds|null|enum|bool|function"
    r"|[a-z]+(-[a-z]+)+"
)
_NO_TOOLS = ("fun", "obj", "src", "match-leak-kinds")  # found there if the name line is missing
_Line = tuple[int, str]


class _MalformedError(Exception):
    def __init__(self, line: _Line, expected: str) -> None:
        super().__init__(f"{line[0]}: expected {expected}, found {clipped(line[1], 60)!r}")


def read_all(names: Iterable[str]) -> list[Entry]:
    return [entry for name in names for entry in _read(Path(name))]


def _read(path: Path) -> list[Entry]:
    try:
        with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise MemtraceError(f"cannot read {path}: {error.strerror}; check --suppressions") from None
    if len(text) > LARGEST_FILE:
        raise MemtraceError(f"{path} is over the 4 MiB limit for suppressions; use wildcards")
    if "\0" in text:
        raise MemtraceError(f"{path} is not UTF-8 text; save the suppressions as UTF-8")
    try:
        return list(parse(text))
    except _MalformedError as error:
        raise MemtraceError(f"{path}:{error}") from None


def parse(text: str) -> Iterator[Entry]:
    stripped = enumerate((line.strip() for line in text.split("\n")), 1)
    lines = ((number, line) for number, line in stripped if line and not line.startswith("#"))
    for line in lines:
        entry = _valgrind(_body(line, lines)) if line[1] == "{" else _sanitizer(line)
        if entry:
            yield entry


def _body(opening: _Line, lines: Iterator[_Line]) -> list[_Line]:
    """The lines of an entry after its name, the closing brace included."""
    body = []
    for line in lines:
        body.append(line)
        if line[1] == "{":
            raise _MalformedError(line, f"}} to close the entry of line {opening[0]}")
        if line[1] == "}":
            if len(body) < 4:
                raise _MalformedError(line, "a name, a TOOL:TYPE line and a frame before this")
            return body[1:]
    raise _MalformedError((opening[0], "the end of the file"), "} to close this entry")


def _sanitizer(line: _Line) -> Entry | None:
    kind, colon, template = (part.strip() for part in line[1].partition(":"))
    if colon and _OTHER_SANITIZERS.fullmatch(kind):
        return None
    if kind != "leak" or not template:
        raise _MalformedError(line, "{ or leak:PATTERN")
    template = re.sub(r"[\[?]", r"[\g<0>]", template)
    glob = template[1:] if template.startswith("^") else f"*{template}"
    glob = glob.partition("$")[0] if "$" in glob else f"{glob}*"
    return Entry(frozenset(_LEAK_KINDS["all"]), "allocation", (ANY_FRAMES, Pattern("any", glob)))


def _valgrind(body: list[_Line]) -> Entry | None:
    header, *rest, closing = body
    if not (parts := re.fullmatch(r"([\w,-]+):([\w-]+)", header[1])) or parts[1] in _NO_TOOLS:
        raise _MalformedError(header, "TOOL:TYPE, such as Memcheck:Leak")
    tools, kind = parts[1].split(","), parts[2]
    view: View
    if "memtrace" in tools:
        if kind not in KINDS:
            raise _MalformedError(header, f"one of the kinds {', '.join(KINDS)}")
        kinds, view = frozenset({kind}), "origin"
    elif "Memcheck" not in tools or _OTHER_MEMCHECK_TYPES.fullmatch(kind):
        return None
    elif kind == "Leak":
        limited = rest[0][1].startswith("match-leak-kinds:")
        kinds, view = _leak_kinds(rest.pop(0) if limited else (0, ":all")), "allocation"
    elif kind == "Free":
        kinds, view = _FREES, "release"
    elif re.fullmatch(r"Addr\d+", kind):
        kinds, view = _ACCESSES, "access"
    else:
        raise _MalformedError(header, "a Memcheck type, such as Leak, Free or Addr4")
    patterns = tuple(map(_pattern, rest))
    if set(patterns) <= {ANY_FRAMES}:
        raise _MalformedError(closing, "a fun:, obj: or src: line before this")
    return Entry(kinds, view, patterns)


def _leak_kinds(line: _Line) -> frozenset[str]:
    words = [word.strip() for word in line[1].partition(":")[2].split(",")]
    if not _LEAK_KINDS.keys() >= set(words):
        raise _MalformedError(line, f"leak kinds out of {', '.join(_LEAK_KINDS)}")
    return frozenset(kind for word in words for kind in _LEAK_KINDS[word])


def _pattern(line: _Line) -> Pattern:
    if line[1] == "...":
        return ANY_FRAMES
    field, _, glob = line[1].partition(":")
    if field not in ("fun", "obj", "src") or not glob:
        raise _MalformedError(line, "fun:, obj:, src: or ...")
    glob = glob.strip().replace("[", "[[]")
    return Pattern(field, frames.unversioned(glob) if field == "fun" else glob)


def origin(finding: Finding) -> Stack:
    return finding.stacks.allocated or finding.stacks.detected


def render(report: Report) -> bytes:
    """An entry for each finding, which Valgrind can read as well."""
    return "".join(dict.fromkeys(map(_entry_text, report.findings))).encode()


def _entry_text(finding: Finding) -> str:
    if word := _LEAK_WORDS.get(finding.kind):
        header = ["Memcheck:Leak", f"match-leak-kinds: {word}"]
        # Valgrind may see another form of new, or of the aligned allocators.
        allocator = re.sub(r"^_Zn.*", "_Zn*", finding.allocated_by or "*")
        allocator = "*align*" if "align" in allocator else allocator
        lines, stack = [f"fun:{allocator}"], finding.stacks.allocated
    elif finding.kind in _FREES:
        header = ["Memcheck:Free"]
        lines, stack = ["fun:*"], finding.stacks.detected  # delete may look like free
    else:
        header, lines, stack = [f"memtrace:{finding.kind}"], [], origin(finding)
    if not (top := frames.headline(stack)):
        return f"# A finding of kind {finding.kind} has no stack to match.\n"
    for frame in stack[: MOST_FRAMES - 1]:
        if frame.cut or (frame != top and frames.is_startup(frame)):
            break
        lines.append(_frame_text(frame))
        if frame.function == "main":
            break
    name = printable(f"{finding.kind} in {frames.short_name(top)}")
    globs = ["".join(c if c.isprintable() else "?" for c in line) for line in lines]
    globs = [glob.rstrip() + "*" if glob.endswith(" ") else glob for glob in globs]
    return "{\n" + "".join(f"   {line}\n" for line in (name, *header, *globs)) + "}\n"


def _frame_text(frame: Frame) -> str:
    if name := frame.symbol or frame.function:
        return f"fun:{name.replace(' ', '?')}"
    return f"obj:*/{frames.base_name(frame.module)}" if frame.module else "obj:*"
