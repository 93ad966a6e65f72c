"""The guard's settings: the twin of guard/settings.c. Cheap to import."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from memtrace.errors import MemtraceError

VARIABLE = "MEMTRACE_GUARD"

_LARGEST_BLOCK = 1 << 43
_SWITCHES = {"off": 0, "on": 1, "no": 0, "yes": 1, "false": 0, "true": 1}
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


class Setting(NamedTuple):
    name: str
    form: Literal["SWITCH", "BYTES", "BYTE", "N", "FILE"]
    most: int
    help: str


SETTINGS = {
    setting.name: setting
    for setting in [
        Setting("fence", "SWITCH", 1, "Put blocks against guard pages, to catch reads too."),
        Setting("fence-below", "SWITCH", 1, "Fence the start of blocks, not their end."),
        Setting("fence-every", "N", 1 << 30, "Fence a random one in N blocks."),
        Setting("halt", "SWITCH", 1, "Raise SIGTRAP at an error."),
        Setting("halt-at", "N", _LARGEST_BLOCK, "Raise SIGTRAP in allocation number N."),
        Setting("redzone-before", "BYTES", 1 << 16, "Redzone before each block (16)."),
        Setting("redzone-after", "BYTES", 1 << 16, "Redzone after each block (16)."),
        Setting("redzone-byte", "BYTE", 255, "What redzones hold (0xfb)."),
        Setting("fill-new", "SWITCH", 1, "Fill new blocks (on)."),
        Setting("fill-new-byte", "BYTE", 255, "What new blocks hold (0xbe)."),
        Setting("fill-new-limit", "BYTES", _LARGEST_BLOCK, "Fill so much of a new block (64K)."),
        Setting("fill-freed", "SWITCH", 1, "Fill freed blocks, to find writes to them (on)."),
        Setting("fill-freed-byte", "BYTE", 255, "What freed blocks hold (0xdd)."),
        Setting("quarantine", "BYTES", 16 << 30, "Freed memory that is held back (8M)."),
        Setting("max-allocation", "BYTES", _LARGEST_BLOCK, "A larger request is a finding."),
        Setting("heap-limit", "BYTES", _LARGEST_BLOCK, "More live bytes are a finding."),
        Setting("depth", "N", 256, "Frames in each stack (64)."),
        Setting("log", "FILE", 0, "The guard appends its own messages to FILE."),
    ]
}


def _number(text: str) -> int | None:
    if text in _SWITCHES:
        return _SWITCHES[text]
    if match := re.fullmatch(r"(?:0x([0-9a-f]{1,20})|([0-9]{1,20}))([kmg]?)", text.lower()):
        return (int(match[1], 16) if match[1] else int(match[2])) * _UNITS[match[3]]
    return None


def _items(text: str) -> Iterator[str]:
    for item in re.findall(r"(?:\\.|[^,\s])(?:\s*(?:\\.|[^,\s]))*", text, re.DOTALL | re.ASCII):
        yield re.sub(r"\\(.)", r"\1", item, flags=re.DOTALL)


class Settings:
    """Those that were given; the guard knows the defaults."""

    def __init__(self, variable: str = "") -> None:
        self.values: dict[str, int | str] = {}
        for item in _items(variable):
            name, has_value, text = item.partition("=")
            if name not in SETTINGS:
                raise MemtraceError(f"{VARIABLE}: {_no_such_setting(name)}")
            is_bare_switch = not has_value and SETTINGS[name].form == "SWITCH"
            self.set(name, "on" if is_bare_switch else text, f"{VARIABLE}: {name}")

    def set(self, name: str, text: str, called: str) -> None:
        setting = SETTINGS[name]
        if setting.form == "FILE":
            self.values[name] = text and str(Path(text).absolute())
        elif (number := _number(text)) is not None and number <= setting.most:
            self.values[name] = number
        else:
            raise MemtraceError(f"{called} takes a number from 0 to {setting.most}, not {text!r}")

    @property
    def fences(self) -> bool:
        return any(value for name, value in self.values.items() if name.startswith("fence"))

    def __str__(self) -> str:
        escaped = (re.sub(r"([\\,\s])", r"\\\1", str(value)) for value in self.values.values())
        return ",".join(map("{}={}".format, self.values, escaped))


def _no_such_setting(name: str) -> str:
    from difflib import get_close_matches

    similar = get_close_matches(name, SETTINGS, 1)
    remedy = f"did you mean {similar[0]}?" if similar else "`memtrace guard --help` lists them"
    return f"there is no setting {name!r}; {remedy}"
