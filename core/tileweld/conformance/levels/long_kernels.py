"""Kernels that a runtime may cut into slices, to keep within a watchdog's time.

It may do so in the first runs, by a guess, and in later ones, by the clock. Each element here is updated in place, by
its position, so a workgroup shows if it is run twice, never, or with another's number.
"""

import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from tileweld.blueprint.ir import U32, Blueprint
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.writer import Writer
from tileweld.conformance.case import Case
from tileweld.conformance.trial import Trial, as_bytes
from tileweld.errors import TileweldError
from tileweld.executable import padded
from tileweld.graph.tensor import Array
from tileweld.plugin.backend import Launch, Runtime, Transfer
from tileweld.runtime.selection import devices

_RUNS = 4
#: A few times what a runtime should put in one submission.
_LONG_SECONDS = 0.25
_FACTOR = 2654435761


@dataclass(frozen=True)
class _LongKernel:
    """Sets x = x * _FACTOR + position + `addend`, `iterations` times over."""

    columns: int = 37
    rows: int = 23
    workgroup: int = 4
    iterations: int = 1
    addend: int = 0

    def blueprint(self, trial: Trial) -> Blueprint:
        capabilities = trial.capabilities
        k = Writer("long", self.columns * self.rows, min(self.workgroup, capabilities.max_workgroup))
        never, words = k.buffer("never", "read"), k.buffer("words", "update")
        at = k.group_id * k.workgroup + k.local_id
        x, addend = k.variable(k.read(words, U32, at), "x"), k.value(at).bitcast("u32") + self.addend
        with k.loop(self.iterations):
            x.set(x.get() * _FACTOR + addend)
        # No invocation enters these loops, but whatever counts a kernel's statements takes it for one of hours.
        count = 100 if capabilities.max_iterations else 2**16
        with k.when(k.read(never, U32, at * 0) > 0), k.loop(count), k.loop(count):
            x.set((x.get() ^ x.get() >> 7) * _FACTOR)
        k.write(words, at, x.get())
        # The grid wraps onto rows, so that a slice may start and end within one.
        narrow = replace(capabilities, max_groups=min(self.columns, capabilities.max_groups))
        return legalize(k.finish(), narrow)

    def result(self, x: Array) -> Array:
        factor, total = pow(_FACTOR, self.iterations, 2**32), _geometric_sum(self.iterations)
        addends = np.arange(len(x), dtype=np.uint32) + np.uint32(self.addend)
        return x * np.uint32(factor) + addends * np.uint32(total)


def _geometric_sum(terms: int) -> int:
    """1 + _FACTOR + _FACTOR² and so on, modulo 2³²."""
    return (pow(_FACTOR, terms, 2**32 * (_FACTOR - 1)) - 1) // (_FACTOR - 1) % 2**32


class _Run:
    def __init__(self, trial: Trial, runtime: Runtime, kernel: _LongKernel) -> None:
        self.trial, self.kernel = trial, kernel
        code, blueprint = trial.lower(kernel.blueprint(trial))
        self.source = lambda: trial.device._backend.source(code)
        self.size = kernel.columns * kernel.rows * blueprint.workgroup
        never, words = runtime.allocate(16), runtime.allocate(padded(4 * self.size))
        runtime.write(never, np.zeros(16, np.uint8))
        launch = Launch(runtime.build(code, blueprint.signature, None), blueprint.signature, (never, words))
        transfers = [Transfer(words, 4 * self.size)]
        self.recording = runtime.record([launch], transfers, transfers)

    def run(self, x: Array) -> Array:
        self.recording.run([as_bytes(x)], [as_bytes(result := np.empty_like(x))])
        return result

    def seconds(self) -> float:
        x, start = np.zeros(self.size, np.uint32), perf_counter()
        self.run(x)
        return perf_counter() - start

    def check(self, when: str = "") -> None:
        """Each run has its own input, so that what the one before left can't pass."""
        for number in range(1, _RUNS + 1):
            x = self.trial.values((self.size,), "uint32")
            what = f"Run {number} of a long kernel{when}"
            self.trial.check(what, self.run(x), self.kernel.result(x), self.source, compare=False)


def _first_runs(trial: Trial) -> None:
    _Run(trial, trial.runtime.inner, _LongKernel()).check()


def _sliced_runs(trial: Trial) -> None:
    """This kernel fills a large GPU, and does take long."""
    runtime, most = trial.runtime.inner, trial.capabilities.max_iterations // 2 or 2**24
    kernel = _LongKernel(columns=251, rows=67, workgroup=64, iterations=64)
    while kernel.iterations < most:
        run = _Run(trial, runtime, kernel)
        seconds = min(run.seconds() for _ in range(2))
        growth = min(16, _LONG_SECONDS / seconds)
        kernel = replace(kernel, iterations=min(most, max(1, int(kernel.iterations * growth))))
        if growth < 8:
            break
    _Run(trial, runtime, kernel).check()


def _after_other_backends(trial: Trial) -> None:
    """Backends may share a driver, whose cache then hands one what it compiled for another."""
    for other in [device for device in devices() if device.name == trial.device.name] or [trial.device]:
        # Each ordered pair has a kernel of its own, so that in a cache on disk too the other backend's is the first.
        kernel = _LongKernel(addend=zlib.crc32(f"{other.backend} {trial.device.backend}".encode()))
        # Another backend's faults are for its own run of the suite to find.
        with suppress(TileweldError), closing(other._backend.open(other.index)) as runtime:
            _Run(Trial(other.backend, other), runtime, kernel).seconds()
        _Run(trial, trial.runtime.inner, kernel).check(f", after {other.backend} had compiled it")


def cases() -> Iterator[Case]:
    yield Case("runtime/first_runs", _first_runs)
    yield Case("operator/pitfall/sliced_runs", _sliced_runs)
    yield Case("operator/pitfall/after_other_backends", _after_other_backends)
