"""A device's one queue: what is in flight, and the destruction of objects once the device has finished with them."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import suppress
from time import perf_counter
from typing import Any, Generic, TypeVar

from tileweld.plugin import DeviceError
from tileweld_vulkan.commands import IN_FLIGHT, Batch, Driver, Resource

#: Waking from a blocking wait takes 60 to 200 µs on NVIDIA's driver, which matters to runs shorter than this.
_POLL_SECONDS = 5e-3
#: Python handles Ctrl-C only between calls.
_WAIT_NANOSECONDS = 50_000_000

R = TypeVar("R", bound=Resource, covariant=True)


class Handle(Generic[R]):
    """Owns a resource. It may be dropped on any thread at any time."""

    __slots__ = ("__weakref__", "queue", "resource")

    def __init__(self, queue: Queue, resource: R) -> None:
        queue.resources[id(resource)] = resource
        self.queue = queue
        self.resource = resource

    def __del__(self) -> None:
        if hasattr(self, "resource"):  # Ctrl-C may have cut `__init__` short.
            self.queue.drop(self.resource)


class Queue:
    """Submissions are numbered from 1. Hold `lock` for every call but `drop`."""

    def __init__(self, driver: Driver, polls: bool) -> None:
        self.driver = driver
        #: Not reentrant, so that a garbage collection in the middle of a call leaves its drops for later.
        self.lock = threading.Lock()
        self.closed = False
        self.submitted = 0
        #: All that isn't destroyed yet, oldest first.
        self.resources: dict[int, Resource] = {}
        self._polls = polls
        self._in_flight: deque[tuple[int, Any]] = deque()
        self._dropped: deque[tuple[int, Resource]] = deque()

    def submit(self, batch: Batch) -> int:
        number = self.submitted + 1
        if len(self._in_flight) >= IN_FLIGHT:
            self.wait(number - IN_FLIGHT)
        try:
            ticket = self.driver.submit(batch, number % IN_FLIGHT)
            self.submitted = number
            self._in_flight.append((number, ticket))
        except BaseException:
            # After Ctrl-C, nothing tells whether the batch was queued.
            with suppress(DeviceError):
                self.driver.wait_idle()
            raise
        return number

    def wait(self, number: int) -> None:
        """Waits for the submissions up to `number`."""
        in_flight, finished = self._in_flight, self.driver.finished
        while in_flight and in_flight[0][0] <= number:
            ticket = in_flight[0][1]
            deadline = perf_counter() + _POLL_SECONDS if self._polls else 0.0
            while not finished(ticket, 0 if perf_counter() < deadline else _WAIT_NANOSECONDS):
                pass
            in_flight.popleft()
        if self._dropped:
            self._destroy_dropped()

    def is_idle(self) -> bool:
        """Doesn't wait."""
        while self._in_flight and self.driver.finished(self._in_flight[0][1], 0):
            self._in_flight.popleft()
        return not self._in_flight

    def drop(self, resource: Resource) -> None:
        if self.closed:
            return
        self._dropped.append((self.submitted, resource))
        if self.lock.acquire(blocking=False):
            try:
                with suppress(DeviceError):  # The next call meets it too, and has a caller to tell.
                    self.collect()
            finally:
                self.lock.release()

    def collect(self) -> None:
        """Destroys what was dropped and is no longer in use, without waiting."""
        if self._dropped and not self.closed:
            self.is_idle()
            self._destroy_dropped()

    def _destroy_dropped(self) -> None:
        while self._dropped and (not self._in_flight or self._dropped[0][0] < self._in_flight[0][0]):
            self.resources.pop(id(self._dropped.popleft()[1])).destroy()

    def close(self) -> None:
        if self.closed:
            return
        with suppress(DeviceError):  # A lost device has stopped, and its objects must still be destroyed.
            self.wait(self.submitted)
        self.closed = True
        self._in_flight.clear()
        self._dropped.clear()
        while self.resources:
            self.resources.popitem()[1].destroy()
        self.driver.close()
