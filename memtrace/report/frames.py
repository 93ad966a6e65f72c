"""Which frames of a stack are the user's own, and their short names."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from memtrace.report.model import Finding, Frame, Stack

_REMEMBERED = 1 << 17
_SYSTEM_MODULE = re.compile(r"(/usr)?/(lib|lib32|lib64|libexec|bin|sbin)/|\[|/memfd:")
_RUNTIME_MODULE = re.compile(
    r"(^|/)(libc|libm|libdl|libpthread|libstdc\+\+|libc\+\+|libgcc_s|ld-linux|ld-musl|libmemtrace\w*)"
    r"[-.][^/]*$"
)
_SYSTEM_FILE = re.compile(r"/usr/(local/)?include/|/usr/lib/|/rustc/|.*/(include/c\+\+|\.cargo)/")
_STARTUP = re.compile(r"(_start|__libc_start_\w+|start_thread|_*(GI_+)?clone3?)(@|$)")
_STANDARD_FUNCTION = re.compile(r"<?(std|__gnu_cxx|core|alloc)::|operator (new|delete)|_ZN?K?St")
_TOKEN = re.compile(
    r"\boperator ?(?:<=>|<<=?|>>=?|->\*?|\(\)|[<>]=?) ?|\(anonymous namespace\)|->|[<>()]|\w+|.",
    re.DOTALL,
)
_NOISE = re.compile(r"\[abi:\w+\]| \[clone [^\]]*\]|__cxx11::|\(anonymous namespace\)::")


def stacks_of(finding: Finding) -> tuple[Stack, ...]:
    """The finding's stacks, the one where it showed first."""
    stacks = finding.stacks
    return tuple(filter(None, (stacks.detected, stacks.freed, stacks.allocated)))


def main_stack(finding: Finding) -> Stack:
    """The stack with the line to look at."""
    if finding.kind in ("overflow", "underflow", "use-after-free") and not caught_in_act(finding):
        # Damage that is found afterwards says nothing of the code that happened to find it.
        return finding.stacks.freed or finding.stacks.allocated or finding.stacks.detected
    return next(iter(stacks_of(finding)), ())


def caught_in_act(finding: Finding) -> bool:
    """Whether `detected` is the stack of the bad access itself."""
    return finding.at_access and bool(finding.stacks.detected)


def is_system(module: str) -> bool:
    return bool(_SYSTEM_MODULE.match(module) or _RUNTIME_MODULE.search(module))


@lru_cache(_REMEMBERED)
def is_own(frame: Frame) -> bool:
    if is_system(frame.module or "") or is_startup(frame):
        return False
    if frame.file:
        return not _SYSTEM_FILE.match(frame.file)
    return bool(frame.module) and not _STANDARD_FUNCTION.match(short_name(frame))


def is_startup(frame: Frame) -> bool:
    return bool(_STARTUP.match(frame.function or ""))


def is_runtime(frame: Frame) -> bool:
    return bool(_RUNTIME_MODULE.search(frame.module or "")) or is_startup(frame)


def own_lines(stack: Stack) -> Iterator[Frame]:
    return (frame for frame in stack if frame.line and frame.file and is_own(frame))


def headline(stack: Stack) -> Frame | None:
    """The first line of the user's own code, or the nearest thing to it."""
    return (
        next(own_lines(stack), None)
        or next(filter(is_own, stack), None)
        or next((frame for frame in stack if not (frame.cut or is_runtime(frame))), None)
        or next((frame for frame in stack if not frame.cut), None)
    )


def telling_lines(stack: Stack) -> list[Frame]:
    """The frames whose source is saved: the headline and its nearest callers."""
    return list(islice(own_lines(stack), 3)) or list(filter(None, [headline(stack)]))


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def relative(path: str, directory: str) -> str:
    return path.removeprefix(directory.rstrip("/") + "/") if directory else path


def address(frame: Frame) -> str:
    module = base_name(frame.module or "unknown")
    return module if frame.offset is None else f"{module}+{frame.offset:#x}"


def place(frame: Frame, directory: str) -> str:
    if not frame.file:
        return address(frame)
    return relative(frame.file, directory) + (f":{frame.line}" if frame.line else "")


def full_name(frame: Frame) -> str:
    return "(stack cut short)" if frame.cut else frame.function or address(frame)


def unversioned(symbol: str) -> str:
    return symbol.partition("@")[0] or symbol


def short_name(frame: Frame) -> str:
    return shortened(full_name(frame))


def describe(frame: Frame | None, directory: str) -> str:
    if frame is None:
        return "an unknown place"
    return place(frame, directory) + (f" in {short_name(frame)}" if frame.function else "")


def through(stack: Stack, frame: Frame | None) -> str:
    """Names the library function that `frame` called, which stands for all frames inside it."""
    position = stack.index(frame) if frame else 0
    return f", through {short_name(stack[position - 1]).replace('<...>', '')}" if position else ""


def trace(stack: Stack, directory: str) -> list[str]:
    """Every frame in full, a line each."""
    return [_in_full(frame, directory) for frame in stack]


@lru_cache(_REMEMBERED)
def _in_full(frame: Frame, directory: str) -> str:
    if frame.cut or not (frame.function or frame.file):
        return full_name(frame)
    return f"{full_name(frame)} ({place(frame, directory)}{', inlined' if frame.inlined else ''})"


@lru_cache(_REMEMBERED)
def shortened(name: str) -> str:
    """A C++ or Rust name without its parameters and template arguments."""
    if not ("::" in name or name.endswith((")", ">", "]"))) or name.startswith("(stack"):
        return name
    kept: list[str] = []
    depth = 0
    for token in _TOKEN.findall(_NOISE.sub("", name)):
        if depth:
            depth += (token in ("<", "(")) - (token in (">", ")"))
        elif token == "(":
            depth = 1
        elif token == "<" and kept and kept[-1] not in (":", " ", "<"):
            kept.append("<...>")
            depth = 1
        else:
            kept.append(token)
    short = re.sub(r" (const|volatile|&&?)(?=$|::| &)", "", "".join(kept)).strip()
    if "<...>" in short and not short.startswith("<"):  # a template's name has its return type
        short = short[short.partition("operator")[0].rfind(" ") + 1 :]
    return name if depth or not short else short


@lru_cache(_REMEMBERED)
def bare_name(function: str) -> str:
    """The last part of a name, which is the same whether or not the call was inlined."""
    name = re.sub(r"::h[0-9a-f]{16}$", "", shortened(function)).replace("<...>", "")
    name = unversioned(name.rpartition("::")[2]).partition(".")[0]
    return name or function
