"""Numbers and untrusted text, as people read them."""


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move a cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def size(count: float) -> str:
    """Exact while a reader might compare it with a sizeof, rounded above that."""
    if abs(count) < 100_000:
        return counted(round(count), "byte")
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        count /= 1024
        if abs(count) < 1024:
            break
    return f"{count:,.1f} {unit}"


def byte_range(start: int, end: int) -> str:
    return f"byte {start}" if end - start == 1 else f"bytes {start} to {end - 1}"


def duration(seconds: float) -> str:
    for length, unit in ((86_400, "day"), (3_600, "hour"), (60, "minute")):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return f"{seconds:.3g} s"


def listed(words: list[str], conjunction: str = "and") -> str:
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"
