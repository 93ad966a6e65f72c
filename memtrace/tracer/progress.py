"""What a terminal shows while memtrace works. A pipe or a log gets none of it."""

from __future__ import annotations

import io
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from memtrace.report import files
from memtrace.report.wording import counted, printable, size

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

    from memtrace.report.model import Report
    from memtrace.tracer.messages import Messages
    from memtrace.tracer.output import Output

TABLE_SECONDS = 1.0
TABLE_ROWS = 12
PATIENCE_SECONDS = 0.7  # quicker work shows no progress, and never imports rich


class _Terminal(io.StringIO):
    """Drawing stops while memtrace is a background job, and when the terminal is gone."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def write(self, text: str) -> int:
        with suppress(OSError):
            if _in_foreground(self._descriptor):
                files.write_all(self._descriptor, text.encode())
        return len(text)


def _in_foreground(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # not our controlling terminal, so job control does not apply
        return True


@contextmanager
def _live(messages: Messages, content: RenderableType, animated: bool) -> Iterator[Live]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    terminal = _Terminal(messages.descriptor)
    console = Console(file=terminal, force_terminal=True, no_color=not messages.colour)
    live = Live(
        content,
        console=console,
        transient=True,
        auto_refresh=animated,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def print_above(text: str) -> None:
        if _in_foreground(messages.descriptor):
            console.print(Text.from_ansi(text.removesuffix("\n")), soft_wrap=True)
        else:
            files.write_all(messages.descriptor, text.encode())

    with live:
        console.show_cursor()  # a killed memtrace could not bring it back
        messages.print_above = print_above
        try:
            yield live
        finally:
            messages.print_above = None


class LiveTable:
    """The sites that hold most memory. Call `show` whenever `due` is true."""

    def __init__(self, messages: Messages, stack: ExitStack) -> None:
        self.active = messages.terminal
        self._messages, self._stack = messages, stack
        self._live: Live | None = None
        self._next = 0.0

    def due(self) -> bool:
        return self.active and time.monotonic() >= self._next

    def show(self, report: Report) -> None:
        if self.active:
            self._live = self._live or self._stack.enter_context(_live(self._messages, "", False))
            self._live.update(_table(report), refresh=True)
            self._next = time.monotonic() + TABLE_SECONDS


@contextmanager
def live_table(output: Output) -> Iterator[LiveTable]:
    with ExitStack() as stack:
        yield LiveTable(output.messages, stack)


def _table(report: Report) -> RenderableType:
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    from memtrace.report import overview

    sampled = report.mode == "sample"
    titles = ["live", "±" if sampled else "blocks", "allocations"]
    columns = [Column(title, justify="right", no_wrap=True) for title in titles]
    columns += [Column("verdict", no_wrap=True)] if sampled else []
    table = Table(*columns, Column("site", no_wrap=True, ratio=1), box=None, expand=True)
    for held, site, name in overview.largest_sites(report, TABLE_ROWS)[1]:
        second = size(site.error_bytes or 0) if sampled else f"{site.live_count:,}"
        cells = [size(held), second, f"{site.allocations:,}"]
        cells += [overview.trend(site)] if sampled else []
        cells.append(printable(re.sub(r"(?<!\S)\S+/", "", name)))  # folders would fill the row
        table.add_row(*map(Text, cells))  # a plain string would be read as markup
    summary = report.summary
    status = (
        f"{summary.seconds:.0f} s: {counted(summary.allocations, 'allocation')}, "
        f"live {size(summary.live_bytes)}. Ctrl-C ends with a report."
    )
    return Group(Text(status, style="bold", no_wrap=True), table)


@contextmanager
def working(
    output: Output, label: str, total: int | None = None
) -> Iterator[Callable[[int], None]]:
    """Shows a bar if the block takes long. It yields a function that adds to the work done."""
    messages = output.messages
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    if not messages.terminal or messages.print_above:
        yield advance
        return
    finished = threading.Event()

    def show() -> None:
        if finished.wait(PATIENCE_SECONDS):
            return
        from rich import progress

        bar = progress.Progress(
            progress.TextColumn("memtrace: {task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
        )
        task = bar.add_task(printable(label), total=total, completed=done)
        with _live(messages, bar, animated=True):
            while not finished.wait(0.1):
                bar.update(task, completed=done)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        finished.set()
        thread.join()
