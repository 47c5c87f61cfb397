"""That a runtime waits where it must. No value shows that, so these compare the times of the calls around a wait.

A fault shows in every attempt, and a busy host in only some, so one good attempt passes.
"""

from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np

from tileweld.blueprint.ir import U32
from tileweld.blueprint.writer import Writer
from tileweld.conformance.case import Case
from tileweld.conformance.trial import Trial
from tileweld.plugin.backend import Launch, Runtime

#: The most runs that a runtime may have unfinished.
MAX_IN_FLIGHT = 64
_ATTEMPTS = 5
#: A run this long takes the device much longer than it takes the host to queue.
_RUN_SECONDS = 2e-3
_INVOCATIONS = 64


def _seconds(*calls: Callable[[], object]) -> float:
    start = perf_counter()
    for call in calls:
        call()
    return perf_counter() - start


class _SlowRun:
    def __init__(self, trial: Trial, runtime: Runtime) -> None:
        self.runtime, self.buffer = runtime, runtime.allocate(4 * _INVOCATIONS)
        runtime.write(self.buffer, np.zeros(4 * _INVOCATIONS, np.uint8))
        most = min(trial.capabilities.max_iterations // 2 or 2**22, 2**22)
        turns, groups = 64, 1
        while True:
            k = Writer("slow", groups)
            words = k.buffer("words", "update")
            total = k.variable(k.read(words, U32, k.group_id), "total")
            with k.loop(turns):
                total.set((total.get() ^ total.get() >> 7) * 2654435761 + 1)
            k.write(words, k.group_id, total.get())
            code, blueprint = trial.lower(k.finish())
            launch = Launch(runtime.build(code, blueprint.signature, None), blueprint.signature, (self.buffer,))
            self.recording = runtime.record([launch], (), ())
            self.seconds = min(_seconds(self.run, self.read) for _ in range(3))
            if self.seconds >= _RUN_SECONDS or groups == _INVOCATIONS:
                return
            growth = min(64, 2 * _RUN_SECONDS / self.seconds)
            turns, groups = (
                (min(most, int(turns * growth)), 1) if turns < most else (most, min(_INVOCATIONS, int(groups * growth)))
            )

    def run(self, count: int = 1) -> None:
        for _ in range(count):
            self.recording.run((), ())

    def read(self) -> None:
        self.runtime.read(self.buffer, np.empty(4, np.uint8))

    def waits_in(self, work: Callable[[], object]) -> bool:
        """Whether most of the time passes within `work`, and not in a read after it."""
        return any(_seconds(work) > _seconds(self.read) for _ in range(_ATTEMPTS))


def _synchronize(trial: Trial) -> None:
    slow = _SlowRun(trial, trial.runtime.inner)

    def work() -> None:
        slow.run(4)
        slow.runtime.synchronize()

    trial.expect(slow.waits_in(work), "synchronize returned with work still queued: the read after it had to wait")


def _bounded_runs(trial: Trial) -> None:
    slow, count = _SlowRun(trial, trial.runtime.inner), 3 * MAX_IN_FLIGHT
    trial.expect(
        slow.waits_in(lambda: slow.run(count)),
        f"Most of {count} runs were unfinished when the last returned. Recording.run must wait at {MAX_IN_FLIGHT}",
    )


def _close_waits(trial: Trial) -> None:
    def waits() -> bool:
        slow = _SlowRun(trial, trial.runtime.backend.open(trial.device.index))
        return _seconds(lambda: slow.run(8), slow.runtime.close) > 3 * slow.seconds

    trial.expect(any(waits() for _ in range(_ATTEMPTS)), "close returned before the queued work could have finished")


def cases() -> Iterator[Case]:
    yield Case("runtime/synchronize", _synchronize)
    yield Case("runtime/bounded_runs", _bounded_runs)
    yield Case("runtime/close_waits", _close_waits)
