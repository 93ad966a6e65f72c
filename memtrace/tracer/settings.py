"""What the user asked of a run, apart from its output."""

from dataclasses import dataclass

MOST_DEPTH = 256


@dataclass(frozen=True)
class Settings:
    max_pause: float = 0.25  # seconds
    only: tuple[str, ...] = ()
    all_children: bool = False
    wait_children: bool = False
    depth: int = 64
    allocators: tuple[str, ...] = ()
    mmap: bool = False
    debug_folders: tuple[str, ...] = ()
    gdb: bool = False
    heap: bool = True
    fds: bool = False
    fd_min_life: float = 10
    fd_grace: float = 2
    fd_kinds: tuple[str, ...] = ("files", "sockets", "pipes", "others")
