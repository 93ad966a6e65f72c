"""Runs memtrace, and stalls it at one of the places where it looks into /proc.

usage: stalling.py FOLDER PLACE python -m memtrace ARGUMENT...

Each place that it passes is added to FOLDER/places. At PLACE it makes FOLDER/stalled, and goes
on once that file is removed.
"""

import sys
import time
from pathlib import Path

from memtrace.cli.main import main

folder, chosen = Path(sys.argv[1]), sys.argv[2]
seen = set()


def callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals["__name__"].startswith("memtrace."):
            yield frame.f_code.co_qualname


def on_event(event, arguments):
    path = str(arguments[0]) if event in ("open", "os.scandir") else ""
    if not (path.startswith("/proc/") and path[6].isdigit()):
        return
    place = "<".join([path.split("/")[3], *callers()])
    if place in seen:
        return
    seen.add(place)
    with (folder / "places").open("a") as places:
        print(place, file=places)
    if place == chosen:
        (folder / "stalled").touch()
        while (folder / "stalled").exists():
            time.sleep(0.002)


sys.addaudithook(on_event)
sys.argv[1:] = sys.argv[6:]
main()
