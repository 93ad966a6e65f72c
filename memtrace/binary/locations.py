"""Looks addresses up in one debug file, and remembers the answers."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from memtrace.binary.cache import cache_folder, replacing
from memtrace.binary.debug_files import DebugFiles, has_dwarf
from memtrace.binary.dwarf import Dwarf, Location
from memtrace.binary.elf import SHF_COMPRESSED, ElfFile
from memtrace.binary.isolation import isolated_map

_Answers = dict[int, list[Location]]


def locate(debug: ElfFile, files: DebugFiles, addresses: Iterable[int]) -> _Answers:
    if not has_dwarf(debug):
        return {}
    saved = _saved_path(debug)
    known = _load(saved) if saved else {}
    missing = sorted(set(addresses) - known.keys())
    if not missing:
        return known
    shared = files.find_shared(debug)
    try:
        dwarf = Dwarf(debug.descriptor, shared.descriptor if shared else None)
    except OSError:  # no libdw
        return known
    answers = isolated_map(dwarf.locate, missing, [f.descriptor for f in (debug, shared) if f])
    known |= {at: found for at, found in zip(missing, answers, strict=True) if found is not None}
    if saved and (shared or not debug.section(".gnu_debugaltlink")):
        with suppress(OSError), replacing(saved) as file:
            file.write(msgspec.msgpack.encode(known))
    return known


def _saved_path(debug: ElfFile) -> Path | None:
    """Answers outlive the run for a distribution's debug files, such as the C library's.

    Nearly every stack passes through those, and inflating one takes longer than a short run.
    """
    section, status = debug.section(".debug_info"), os.fstat(debug.descriptor)
    if not (section and section.flags & SHF_COMPRESSED and debug.build_id):
        return None
    if not debug.path.endswith(f"{debug.build_id[2:]}.debug"):
        return None
    # Anyone can copy a build id, so the name also says which file gave the answers.
    with suppress(OSError):
        return cache_folder() / f"{debug.build_id}-{status.st_ino}-{status.st_ctime_ns}.lines"
    return None


def _load(saved: Path) -> _Answers:
    try:
        return msgspec.msgpack.decode(saved.read_bytes(), type=_Answers)
    except (OSError, ValueError, msgspec.DecodeError):
        return {}
