"""Which programs are traced, and whose leaks are findings."""

from fnmatch import fnmatchcase
from pathlib import PurePath

from memtrace.binary.allocators import is_sanitized
from memtrace.capture.image import Image
from memtrace.tracer.settings import Settings

_SYSTEM_FOLDERS = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib64/")


def is_picked(paths: list[str], settings: Settings) -> bool:
    """By its path, or the name that it was called by: python3 is a link to python3.11."""
    names = (*paths, *(PurePath(path).name for path in paths))
    return not settings.only or any(
        fnmatchcase(name, glob) for glob in settings.only for name in names
    )


def leaks_count(image: Image, settings: Settings) -> bool:
    """For a child program. Compilers and linkers leak on purpose."""
    return (
        settings.all_children
        or bool(settings.only)
        or not image.program.startswith(_SYSTEM_FOLDERS)
    )


def reason_to_let_go(image: Image) -> str | None:
    if not image.modules.is_x86_64:
        return "it is a 32-bit program; memtrace checks x86-64 programs, so build it without -m32"
    if any(is_sanitized(module.elf) for module in image.modules):
        return (
            "it is built with a sanitizer, which has a heap of its own; build it without -fsanitize"
        )
    return None
