"""Fetches debug files by build id from the servers in DEBUGINFOD_URLS."""

import os
import time
from contextlib import suppress
from typing import IO

from memtrace.binary.cache import cache_folder, replacing
from memtrace.binary.elf import ElfFile

_CONNECT_SECONDS = 5
_DOWNLOAD_SECONDS = 120
_LARGEST_DOWNLOAD = 8 << 30
_MISS_SECONDS = 600


class Debuginfod:
    def __init__(self) -> None:
        urls = os.environ.get("DEBUGINFOD_URLS", "").split()
        self._servers = [url.rstrip("/") for url in urls if url.startswith(("http://", "https://"))]

    def fetch(self, build_id: str) -> ElfFile | None:
        if not self._servers:
            return None
        try:
            kept = cache_folder() / f"{build_id}.debug"
        except OSError:
            return self._download(build_id)
        with suppress(OSError):
            # An empty file records that no server had it.
            status = kept.stat()
            if status.st_size or time.time() - status.st_mtime < _MISS_SECONDS:
                return ElfFile.open(kept) if status.st_size else None
        found = self._download(build_id)
        with suppress(OSError):
            if found or self._servers:
                with replacing(kept) as copy:
                    while found and (chunk := found.bytes_at(copy.tell(), 1 << 20)):
                        copy.write(chunk)
        return found

    def _download(self, build_id: str) -> ElfFile | None:
        import tempfile
        from http.client import HTTPException
        from urllib.error import HTTPError

        for server in list(self._servers):
            url = f"{server}/buildid/{build_id}/debuginfo"
            try:
                with tempfile.TemporaryFile() as file:
                    _copy(url, file)
                    found = ElfFile(os.dup(file.fileno()), url)
                if found.build_id == build_id:
                    return found
            except HTTPError:
                continue
            except (OSError, HTTPException, ValueError):
                self._servers.remove(server)  # or each file would wait for it again
        return None


def _copy(url: str, file: IO[bytes]) -> None:
    from urllib.request import urlopen

    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    with urlopen(url, timeout=_CONNECT_SECONDS) as response:
        while chunk := response.read1(1 << 20):
            file.write(chunk)
            if time.monotonic() > deadline or file.tell() > _LARGEST_DOWNLOAD:
                raise TimeoutError(url)
        if response.length:
            raise ConnectionError(f"{url} was cut short")
    file.flush()
