"""A progress line for long work. It shows only on a terminal, and only once the work has proved slow."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

DELAY = 0.7
_silenced = ContextVar("silenced", default=False)


class Progress:
    def __init__(self, title: str, total: float, visible: bool) -> None:
        self._title, self._total, self._visible = title, total, visible
        self._due = time.monotonic() + DELAY
        self._bar: rich.progress.Progress | None = None

    def show(self, done: float, note: str = "") -> None:
        if not self._visible or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        self._bar = bar = self._bar or _new_bar(self._title, self._total)
        bar.update(bar.task_ids[0], completed=done, note=note)
        bar.start()
        bar.refresh()

    def erase(self) -> None:
        """Makes way for other output. The next `show` draws the line again."""
        if self._bar:
            self._bar.stop()
            self._bar = None


def _new_bar(title: str, total: float) -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    heading, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
    columns = (heading, BarColumn(24), TaskProgressColumn(), note)
    # A library leaves the program's streams alone, and a thread that redraws would disturb the tuner's timings.
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        auto_refresh=False,
    )
    bar.add_task(title, total=total)
    return bar


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides the progress of work within it, for a caller that shows its own."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


@contextlib.contextmanager
def progress(title: str, total: float) -> Iterator[Progress]:
    terminal = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    bar = Progress(title, total, terminal and not _silenced.get() and os.environ.get("TILEWELD_PROGRESS") != "0")
    try:
        with quiet():
            yield bar
    finally:
        bar.erase()
