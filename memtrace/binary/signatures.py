"""What an allocator function's arguments mean, written as `NAME:ARGUMENT,ARGUMENT`."""

import re
from dataclasses import dataclass
from enum import Enum

from memtrace.errors import MemtraceError

_ARGUMENT_WORDS = ("size", "count", "ptr", "out", "_")
_REGISTER_ARGUMENTS = 6
_EXAMPLE = "--allocator 'pool_get:_,size pool_put:_,ptr'"


class Role(Enum):
    ALLOCATE = "allocate"
    FREE = "free"
    RESIZE = "resize"


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: tuple[str, ...]

    def position(self, word: str) -> int | None:
        return self.arguments.index(word) if word in self.arguments else None

    @property
    def role(self) -> Role:
        if "ptr" not in self.arguments:
            return Role.ALLOCATE
        return Role.RESIZE if "size" in self.arguments else Role.FREE


@dataclass(frozen=True)
class CustomAllocator:
    signatures: tuple[Signature, ...]


def parse_signatures(text: str) -> tuple[Signature, ...]:
    parts = (word.rpartition(":") for word in text.split())
    return tuple(Signature(name, tuple(arguments.split(","))) for name, _, arguments in parts)


def parse_custom(text: str) -> CustomAllocator:
    """Reads one --allocator value: a pool's functions, separated by spaces."""
    signatures = parse_signatures(re.sub(r"\s*([,:])\s*", r"\1", text))
    for signature in signatures:
        if problem := _problem(signature):
            raise MemtraceError(f"--allocator: {problem}; write it like {_EXAMPLE}")
    roles = {signature.role for signature in signatures}
    if Role.RESIZE not in roles and roles != {Role.ALLOCATE, Role.FREE}:
        raise MemtraceError(
            "--allocator needs a function that allocates (size) and one that frees (ptr), "
            f"in one value: {_EXAMPLE}"
        )
    return CustomAllocator(signatures)


def _problem(signature: Signature) -> str | None:
    name, arguments = signature.name, signature.arguments
    if not name:
        return f"{','.join(arguments)!r} is not NAME:ARGUMENTS"
    if "::" in name:
        return f"give {name} by its mangled name, as `nm` prints it"
    for word in arguments:
        if word not in _ARGUMENT_WORDS:
            return f"{name} has the argument {word!r}, not one of {', '.join(_ARGUMENT_WORDS)}"
        if word != "_" and arguments.count(word) > 1:
            return f"{name} has more than one {word} argument"
    if any(word != "_" for word in arguments[_REGISTER_ARGUMENTS:]):
        return f"only the first {_REGISTER_ARGUMENTS} arguments of {name} can be read"
    if "size" not in arguments and {*arguments, "_"} != {"ptr", "_"}:
        return f"{name} needs a size argument, or a ptr argument alone"
    if "out" in arguments and "ptr" in arguments:
        return f"{name} cannot have both out and ptr"
    return None
