"""A progress line for long work. It shows only on a terminal, and only once the work has proved slow."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar

DELAY = 0.7
_silenced = ContextVar("silenced", default=False)


class Progress:
    def __init__(self, title: str, total: float, visible: bool) -> None:
        self.title = title
        self.total = total
        self._visible = visible
        self._next = time.monotonic() + DELAY
        self._drawn = False

    def show(self, done: float, note: str = "") -> None:
        if not self._visible or time.monotonic() < self._next:
            return
        self._next = time.monotonic() + 0.1
        share = min(1.0, done / self.total) if self.total else 1.0
        line = f"{self.title} [{'#' * round(24 * share):-<24}] {share:4.0%} {note}"
        self._drawn = True
        print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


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
