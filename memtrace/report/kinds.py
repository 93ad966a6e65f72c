"""The kinds of finding, and what is said of each."""

from typing import NamedTuple


class KindInfo(NamedTuple):
    title: str
    plural: str
    weakness: int  # its number in the Common Weakness Enumeration
    remedy: str


# In the order of a report: corruption first, since it can cause everything after it.
KINDS = {
    "double-free": KindInfo(
        "double free",
        "double frees",
        415,
        "Remove one of the two frees, or set the pointer to NULL after the first.",
    ),
    "invalid-free": KindInfo(
        "invalid free",
        "invalid frees",
        590,
        "Free only the exact pointer that malloc or new returned.",
    ),
    "use-after-free": KindInfo(
        "use after free",
        "uses after free",
        416,
        "Free the block after its last use, and keep no pointer to it afterwards.",
    ),
    "overflow": KindInfo(
        "overflow",
        "overflows",
        122,
        "Check the size that is allocated, and the last index that is used.",
    ),
    "underflow": KindInfo(
        "underflow",
        "underflows",
        124,
        "Look for a negative index, or a pointer that is moved back too far.",
    ),
    "mismatched-free": KindInfo(
        "mismatched free",
        "mismatched frees",
        762,
        "Pair malloc with free, new with delete, and new[] with delete[].",
    ),
    "uninitialized": KindInfo(
        "uninitialized value",
        "uninitialized values",
        908,
        "Set those bytes before they are read, or allocate with calloc or new T().",
    ),
    "limit": KindInfo(
        "exceeded limit",
        "exceeded limits",
        770,
        "Check how the size is computed, or raise the limit.",
    ),
    "leak": KindInfo(
        "leak",
        "leaks",
        401,
        "Free each block before its last pointer is overwritten or goes out of scope.",
    ),
    "indirect-leak": KindInfo(
        "indirect leak",
        "indirect leaks",
        401,
        "Free these blocks before the block that points to them.",
    ),
    "growth": KindInfo(
        "growing site",
        "growing sites",
        770,
        "Remove entries that are no longer needed, or put a bound on the container.",
    ),
    "fd-leak": KindInfo(
        "descriptor leak",
        "descriptor leaks",
        775,
        "Close the descriptor on every path, error paths included.",
    ),
    "still-reachable": KindInfo(
        "unfreed allocation",
        "unfreed allocations",
        401,
        "Free these blocks before the program exits.",
    ),
}
LEFT_AT_EXIT = ("leak", "indirect-leak", "still-reachable")
