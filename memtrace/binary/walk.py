"""One step of the x86-64 stack walk: the Python twin of bpf/walk.h."""

from collections.abc import Callable
from enum import Enum, IntEnum
from typing import NamedTuple

UCONTEXT_BP, UCONTEXT_SP, UCONTEXT_IP = 120, 160, 168
GUESS_REACH = 1 << 20
_WORD = (1 << 64) - 1


class RuleKind(IntEnum):
    UNKNOWN = 0
    FROM_SP = 1
    FROM_BP = 2
    REALIGNED = 3
    SIGNAL = 4
    OUTERMOST = 5
    GUESS = 6
    UNSUPPORTED = 7


class Frame(NamedTuple):
    ip: int
    sp: int
    bp: int


class Step(Enum):
    MOVED = 0
    ENDED = 1
    CUT = 2


def pack_rule(kind: RuleKind, offset: int, saved_bp: int = 0) -> int:
    """The rule for these distances in bytes, or UNSUPPORTED if they do not fit in one."""
    if offset % 8 or saved_bp % 8 or not 0 <= offset < 8 << 19 or not 0 <= saved_bp < 8 << 10:
        return RuleKind.UNSUPPORTED
    return kind | saved_bp // 8 << 3 | offset // 8 << 13


def step(frame: Frame, rule: int, read_word: Callable[[int], int | None]) -> tuple[Step, Frame]:
    """The caller's frame if the step is MOVED; otherwise `frame` itself."""
    kind, offset, saved_bp = rule & 7, (rule >> 13) * 8, (rule >> 3 & 1023) * 8
    base: int | None = None
    bp_slot = 0
    if kind == RuleKind.FROM_SP:
        base = frame.sp + offset & _WORD
    elif kind == RuleKind.FROM_BP:
        base = frame.bp + offset & _WORD
    elif kind == RuleKind.REALIGNED:
        base, bp_slot = read_word(frame.bp - offset & _WORD), frame.bp
    elif kind == RuleKind.GUESS:
        if frame.bp - frame.sp & _WORD <= GUESS_REACH and not frame.bp & 7:
            base, bp_slot = frame.bp + 16 & _WORD, frame.bp
    elif kind == RuleKind.SIGNAL:
        slots = UCONTEXT_IP, UCONTEXT_SP, UCONTEXT_BP
        ip, sp, bp = (read_word(frame.sp + slot & _WORD) for slot in slots)
        if ip is not None and sp is not None and bp is not None:
            # An interrupted instruction has not run yet.
            return Step.MOVED, Frame(ip + 1 & _WORD, sp, bp)
    elif kind == RuleKind.OUTERMOST:
        return Step.ENDED, frame
    if base is None or base <= frame.sp:
        return Step.CUT, frame
    if saved_bp:
        bp_slot = base - saved_bp & _WORD
    bp = read_word(bp_slot) if bp_slot else frame.bp
    ip = read_word(base - 8 & _WORD)
    if bp is None or ip is None:
        return Step.CUT, frame
    return (Step.MOVED, Frame(ip, base, bp)) if ip else (Step.ENDED, frame)
