"""Runs cases in other processes, so that a crash or a hang costs one case."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait

from tileweld.conformance.case import Case
from tileweld.conformance.catalog import by_name
from tileweld.conformance.result import Result
from tileweld.conformance.target import Target
from tileweld.progress import quiet
from tileweld.runtime.selection import devices

Task = tuple[Target, Case]


def _serve(connection: Connection) -> None:
    # Ctrl-C reaches the whole process group, and it is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("tileweld").setLevel(logging.ERROR)
    with quiet(), contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while task := connection.recv():
            backend, index, switch, guard_zones, name = task
            connection.send(Target(devices(backend)[index], switch, guard_zones).run(by_name()[name]))


@contextlib.contextmanager
def _single_threaded_numpy() -> Iterator[None]:
    """Otherwise each worker's BLAS spins a thread on every core."""
    missing = "OPENBLAS_NUM_THREADS" not in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        yield
    finally:
        if missing:
            del os.environ["OPENBLAS_NUM_THREADS"]


class _Worker:
    def __init__(self) -> None:
        # Drivers don't survive a fork.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with _single_threaded_numpy():
            self.process.start()
        theirs.close()

    def begin(self, task: Task) -> None:
        self.target, self.case = target, case = task
        self.started, device = time.monotonic(), target.device
        with contextlib.suppress(OSError):  # If it has died, the missing reply tells.
            self.connection.send((device.backend, device.index, target.switch, target.guard_zones, case.name))

    def collect(self) -> Result:
        if self.connection.poll():
            with contextlib.suppress(EOFError, OSError):
                return self.connection.recv()
            self.stop(patience=5)
            code = self.process.exitcode or 0
            message = f"The process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
        else:
            self.stop(patience=0)
            message = "It hung, or needs a longer --timeout"
        seconds, name = time.monotonic() - self.started, self.case.name
        return Result(name, self.target.label, "failed", seconds, message, command=self.target.command(name))

    def stop(self, patience: float) -> None:
        self.connection.close()
        self.process.join(patience)
        self.process.kill()
        self.process.join()


def run(tasks: Iterable[Task], jobs: int, timeout: float) -> Iterator[Result]:
    """Yields results as they come. With no `jobs`, the cases run in this process, where a debugger can follow them."""
    if not jobs:
        yield from (target.run(case) for target, case in tasks)
        return
    queue = deque(tasks)
    busy: list[_Worker] = []
    idle: list[_Worker] = []
    try:
        while queue or busy:
            while queue and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker())
                busy[-1].begin(queue.popleft())
            left = min(worker.started for worker in busy) + timeout - time.monotonic()
            ready = wait([worker.connection for worker in busy], max(left, 0))
            for worker in [w for w in busy if w.connection in ready or time.monotonic() - w.started >= timeout]:
                result = worker.collect()
                busy.remove(worker)
                if not worker.connection.closed:
                    idle.append(worker)
                yield result
    finally:
        for worker in idle:
            worker.connection.close()
        for worker in busy + idle:
            worker.stop(patience=10 if worker in idle else 0)
