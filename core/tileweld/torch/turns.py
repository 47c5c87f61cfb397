"""Threads take turns at the record. If their operators were mixed there, no stretch of it would ever come again.

A turn ends when its thread reads a result, or pauses. This decides only what compiles: the lock keeps the record sound.
"""

import os
import time
from collections import deque
from threading import Thread, current_thread, get_ident
from weakref import WeakSet

from tileweld.torch.record import record
from tileweld.torch.settings import lock

#: A thread that calls no operator for so long has paused. One that never pauses or reads is interrupted at last.
_PAUSE_SECONDS, _MOST_SECONDS, _POLL_SECONDS = 0.02, 5.0, 0.0005


class _Turns:
    def __init__(self) -> None:
        self.thread: int | None = None
        #: All that have ever taken one.
        self._takers: WeakSet[Thread] = WeakSet()
        self._calls = 0
        self._waiting: deque[int] = deque()

    @property
    def is_private(self) -> bool:
        """Whether any other thread that has used the device has ended. Hold the lock."""
        return not any(thread.is_alive() and thread is not current_thread() for thread in self._takers)

    def take(self) -> None:
        """Before an operator, and before taking the lock."""
        if self.thread == (own := get_ident()):
            self._calls += 1
        elif lock._is_owned():  # type: ignore[attr-defined]
            self.thread = self.thread or own  # It can't wait in the middle of an operator.
        else:
            with lock:
                self._takers.add(current_thread())
            self._waiting.append(own)
            try:
                self._wait(own)
            finally:
                self._waiting.remove(own)

    def _wait(self, own: int) -> None:
        seen, idle = None, 0.0
        for _ in range(int(_MOST_SECONDS / _POLL_SECONDS)):
            with lock:
                progress = self._calls, len(record.entries)  # A replay only records.
                idle, seen = idle + _POLL_SECONDS if seen == progress else 0.0, progress
                if self._waiting[0] == own and (self.thread is None or idle >= _PAUSE_SECONDS):
                    return self._begin(own)
            time.sleep(_POLL_SECONDS)
        with lock:
            return self._begin(own)

    def _begin(self, own: int) -> None:
        if self.thread is not None:
            record.flush()
        self.thread = own
        self._calls += 1

    def end(self) -> None:
        """After a read. Hold the lock."""
        if self.thread == get_ident() and not record.entries:
            self.thread = None


turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=turns.__init__)  # type: ignore[misc]
