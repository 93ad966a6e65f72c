"""`memtrace report` and `diff` on a large run, as whole commands."""

import time
from collections.abc import Iterator
from functools import partial

from bench.timing import Row, medians, seconds
from memtrace.report import formats, json
from tests import harness
from tests.reports.browser import chromium
from tests.reports.samples import large

SITES = 20_000


def measure() -> Iterator[Row]:
    folder = harness.new_folder()
    saved = folder / "run.json"
    saved.write_bytes(json.render(large(SITES, findings=SITES)))
    report = partial(seconds, *harness.MEMTRACE, "report", saved, "--format")
    commands = {name: partial(report, name, "-o", folder / name) for name in formats.FORMATS}
    commands["diff"] = partial(seconds, *harness.MEMTRACE, "diff", saved, saved)
    for name, taken in medians(commands).items():
        target = 3 if name in formats.FORMATS else None
        yield Row(f"{name}: {SITES:,} leaking sites of 24 frames", taken, "s", at_most=target)
    yield Row("size of that HTML page", (folder / "html").stat().st_size / 1e6, "MB", at_most=5)
    page = (folder / "html").rename(folder / "run.html")
    harness.need("chromedriver")
    with chromium() as browser:
        started = time.perf_counter()
        browser.get(page.as_uri())
        browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
        yield Row("opening it in Chromium", time.perf_counter() - started, "s", at_most=2)
