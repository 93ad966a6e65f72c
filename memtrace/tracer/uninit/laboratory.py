"""Makes the runs that the search asks for, and keeps the sites that they show."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memtrace.analysis.bisect_sites import Divergence, Plan, Site
from memtrace.binary.elf import ElfFile
from memtrace.process import procfs
from memtrace.process.user import User
from memtrace.tracer.uninit.board import MOST_SITES, Kind, Log, SiteEntry
from memtrace.tracer.uninit.runs import Runner


class Origin(NamedTuple):
    """A site as it was first seen."""

    program: str
    entry: SiteEntry  # its frames name modules by key


class Laboratory:
    def __init__(self, runner: Runner, user: User, say: Callable[[str], None]) -> None:
        self.sites: dict[int, Site] = {}
        self.origins: dict[int, Origin] = {}
        self._paths: dict[int, bytes] = {}
        self._files: dict[int, ElfFile | None] = {}
        self._runner = runner
        self._user = user
        self._say = say

    def say(self, text: str) -> None:
        self._say(text)

    def run(self, plan: Plan, hurried: bool = False) -> Divergence | None:
        divergence, log = self._runner.again(plan, hurried)
        self._learn(log)
        return divergence

    def file(self, module: int) -> ElfFile | None:
        if module not in self._files:
            self._files[module] = None
            path = Path(os.fsdecode(self._paths.get(module, b"")))
            with self._user.acting(), suppress(OSError):
                self._files[module] = ElfFile.open(path) if path.is_file() else None
        return self._files[module]

    def _learn(self, log: Log) -> None:
        programs: dict[int, str] = {}
        modules: dict[int, int] = {}
        for entry in log.entries:
            if entry.kind == Kind.START:
                programs[entry.pid] = procfs.text(entry.path)
            elif entry.kind == Kind.MODULE:
                modules[entry.place] = entry.first
                self._paths[entry.first] = entry.path
            elif entry.kind == Kind.SITE and entry.first not in self.sites:
                site = entry.site
                if len(self.sites) < MOST_SITES and site.smallest <= site.largest:
                    frames = [(modules.get(place, 0), address) for place, address in site.frames]
                    self.sites[entry.first] = Site(tuple(frames), site.largest)
                    program = programs.get(entry.pid, "")
                    site = site._replace(frames=frames)
                    self.origins[entry.first] = Origin(program, site)
