"""Runs one group's kernels alone, on seeded data, to time them and to compare their results."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tileweld import kernels
from tileweld.compiler.compare import difference
from tileweld.dtypes import is_float
from tileweld.fusion import Edge, Group
from tileweld.graph.sizes import Lengths, typical, value_of
from tileweld.graph.tensor import Array
from tileweld.plugin.backend import Recording
from tileweld.runtime.device import Device
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.session import Built
from tileweld.runtime.timing import raise_clock

#: A sample repeats a launch until it is this long, so that a timestamp's resolution doesn't matter.
_SAMPLE_SECONDS = 100e-6
_MAX_REPEATS = 16
_TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


class Testbed:
    def __init__(
        self, group: Group, constants: Mapping[Edge, Array], lengths: Lengths, device: Device, default: Built
    ) -> None:
        self._constants, self._lengths = constants, lengths
        self.group = group
        self._device = device
        self._session = device._session()
        self._default = default
        self._outputs = [
            (typical(t.size), dtype) for t, dtype in zip(group.writes, group.body.write_types, strict=True)
        ]
        self._writes = [self._session.allocate(size * dtype.itemsize) for size, dtype in self._outputs]
        self._reads = self._inputs(signed=True)
        self._guards: tuple[Any, ...] = ()
        if guards := group.body.range_checks:
            self._offset = self._session.weight(np.zeros(4, np.uint8))
            self._guards = (self._offset.buffer, self._session.allocate(4 * len(guards)))
        repeats = kernels.launches(group.body, kernels.default_schedule(group.body, device.capabilities))
        #: A kernel that is launched many times in turn is timed over all of them.
        self._turns = [self._session.weight(as_bytes(np.array(n, np.int32))) for n in range(typical(repeats))]
        self._expected: list[Array] | None = None
        once = self._record(default, 1)
        self._time(once)  # Drivers finish compiling, and page memory in, on a first launch.
        self._repeats = max(1, min(_MAX_REPEATS, math.ceil(_SAMPLE_SECONDS / max(self._time(once), 1e-9))))

    def timer(self, kernel: Built) -> Recording:
        return self._record(kernel, self._repeats)

    def warm(self) -> None:
        """A slow clock would favour other schedules than a busy device does."""
        if not self._device.software:
            with self._session.lock:
                raise_clock(self._session, self._record(self._default, _MAX_REPEATS if self._repeats > 1 else 1))

    def sample(self, timer: Recording) -> float:
        """Device seconds for one launch."""
        return self._time(timer) / self._repeats

    def agrees(self, kernel: Built) -> bool:
        """Whether a kernel writes what the default one does, in every element."""
        if self._expected is None:
            self._expected = self._run(self._default)
            # A logarithm or a root of signed data gives NaN, which would hide any fault.
            if any(is_float(out.dtype) and np.isfinite(out).mean() < 0.9 for out in self._expected):
                self._reads = self._inputs(signed=False)
                self._expected = self._run(self._default)
        return all(map(_close, self._run(kernel), self._expected))

    def _inputs(self, signed: bool) -> list[Any]:
        generator = np.random.default_rng(0)
        buffers = []
        for index, (tensor, dtype) in enumerate(zip(self.group.reads, self.group.body.read_types, strict=True)):
            if tensor.constant:
                # A model's own weights may be all alike, and hide a wrong index. Its scales and indices must stay.
                matrix = tensor.size > max(tensor.shape, default=1) and tensor.dtype != np.int32
                values = _seeded(generator, tensor, tensor.dtype, signed, 1 / 16) if matrix else self._constants[tensor]
                data = as_bytes(kernels.layout(self.group.body, self._device.capabilities, index).pack(values))
            elif self.group.body.lengths and index == len(self.group.reads) - 1:
                data = as_bytes(np.array([*self._lengths.values()], np.int32))
            else:
                data = as_bytes(_seeded(generator, tensor, dtype, signed, 1))
            buffers.append(self._session.allocate(data.size))
            if data.size:
                with self._session.lock:
                    self._session.open().write(buffers[-1], data)
        return buffers

    def _record(self, kernel: Built, repeats: int) -> Recording:
        code = kernel.code.sized(lambda size: value_of(size, self._lengths))
        buffers = (*self._reads, *self._writes, *self._guards)
        turns = [(*buffers, number.buffer) for number in self._turns] or [buffers]
        launches = [code.launch(kernel.handle, turn) for turn in turns]
        with self._session.lock:
            return self._session.open().record(launches * repeats, (), ())

    def _time(self, recording: Recording) -> float:
        with self._session.lock:
            self._session.open()
            return recording.time().seconds

    def _run(self, kernel: Built) -> list[Array]:
        outputs = [np.empty(size, dtype) for size, dtype in self._outputs]
        with self._session.lock:
            runtime = self._session.open()
            for buffer, out in zip(self._writes, outputs, strict=True):
                # Otherwise an element that the kernel skips would keep the last kernel's right value.
                runtime.write(buffer, np.full(out.nbytes, 0x7B, np.uint8))
            self._record(kernel, 1).run((), ())
            for buffer, out in zip(self._writes, outputs, strict=True):
                runtime.read(buffer, as_bytes(out))
        return outputs


def _seeded(generator: np.random.Generator, tensor: Edge, dtype: np.dtype, signed: bool, scale: float) -> Array:
    """Floats are multiples of a power of two, so most sums are exact in any order, and a floor after one agrees."""
    shape = [*map(typical, tensor.shape)]
    if is_float(dtype):
        steps = generator.integers(-16 if signed else 1, 17, shape, np.int8)
        return np.asarray(steps * np.float32(scale / 16), dtype)
    low, high = {"bool": (0, 2), "int8": (-128, 128), "uint8": (0, 256)}.get(dtype.name, (0, 64))
    return np.asarray(generator.integers(low, high, shape, np.int16), dtype)


def _close(got: Array, want: Array) -> bool:
    same = np.array_equal(as_bytes(got), as_bytes(want))
    return same or not difference(got, want, _TOLERANCE.get(want.dtype.name, 0))
