"""Compiles a general variant's kernels for one exact set of lengths, without holding up any run.

That happens in a process of its own, which runs `specializing.py`: a thread would take turns with the caller for
Python's lock, and couldn't be stopped inside a driver's compiler. The caller's process only loads what comes back. If
anything fails, the general kernels go on serving.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace

from tileweld.compiler.fingerprint import toolchain
from tileweld.compiler.processes import Worker
from tileweld.compiler.specializing import Request, specialize
from tileweld.errors import TileweldError
from tileweld.executable import Code
from tileweld.fusion import Group
from tileweld.graph.primitives import Custom
from tileweld.graph.sizes import Lengths
from tileweld.kernels import Schedule
from tileweld.runtime import Device
from tileweld.runtime.session import Built

log = logging.getLogger("tileweld")

#: By a dispatch's number: its kernel and its schedule.
Kernels = dict[int, tuple[Built, Schedule]]


class Job:
    """One runs at a time in a process."""

    running: Job | None = None
    _lock = threading.Lock()

    def __init__(self, device: Device, request: Request, adopt: Callable[[Kernels], None]) -> None:
        self._session, self._request, self._adopt = device._session(), request, adopt
        self._worker: Worker | None = None
        self._is_cancelled = False
        #: Held while a kernel is being loaded, since a driver must not be unloaded meanwhile.
        self._loading = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="tileweld specializing", daemon=True)

    @staticmethod
    def start(device: Device, request: Request, adopt: Callable[[Kernels], None]) -> Job | None:
        """None while another is running."""
        with Job._lock:
            if Job.running is not None:
                return None
            Job.running = job = Job(device, request, adopt)
        job._thread.start()
        return job

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._worker is not None:
            self._worker.kill()

    def wait(self) -> None:
        self._thread.join()

    def _work(self) -> None:
        try:
            with contextlib.closing(Worker()) as self._worker:
                compiled = {} if self._is_cancelled else self._worker.call(specialize, self._request)
            self._adopt({at: (self._loaded(code, binary), each) for at, (code, binary, each) in compiled.items()})
        except (OSError, TileweldError) as error:
            log.log(logging.DEBUG if self._is_cancelled else logging.INFO, "A shape wasn't specialized: %s", error)
        finally:
            Job.running = None

    def _loaded(self, code: Code, binary: bytes | None) -> Built:
        with self._loading:
            if self._is_cancelled:
                raise OSError("it was cancelled")
            return self._session.kernel(code, binary)


def request_for(
    device: Device, cache: bool, lengths: Lengths, launched: Mapping[int, tuple[Group, Schedule]]
) -> Request:
    """It leaves out the tensors, and users' own kernels, whose functions may not pickle."""
    bare = {
        number: (replace(group, reads=(), writes=(), narrowest=None), schedule)
        for number, (group, schedule) in launched.items()
        if group.body.lengths and not any(isinstance(step.op, Custom) for step in group.body.steps)
    }
    return Request(device.backend, device.index, device.capabilities, toolchain(device), cache, lengths, bare)


@atexit.register
def _abandon() -> None:
    if (job := Job.running) is not None:
        job.cancel()
        with job._loading:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(Job, "running", None))
