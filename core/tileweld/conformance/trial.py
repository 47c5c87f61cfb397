"""One run of one case: its device, its data and its checks."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.verify import verify
from tileweld.conformance.bounds import Bounded, exact, worst_element
from tileweld.conformance.guard import GuardedRuntime, poison
from tileweld.conformance.result import Evidence, Failure, Unsupported
from tileweld.dtypes import TABLE, is_float, limits, named
from tileweld.executable import padded
from tileweld.graph.tensor import Array, Shape
from tileweld.plugin.backend import Bytes, Launch, Transfer
from tileweld.runtime.device import Device

#: Elements of each output that are kept for comparing devices.
_SAMPLES = 256


def as_bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def edge_values(dtype: Any) -> Array:
    """Where arithmetic goes wrong: zeros, ties, the ends of a type's range, infinities and NaN."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 100, info.smallest_normal, info.max, np.inf], dtype)
        return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    values = [0, 1, 2, 3, 7, -1, -2, -7, low, low + 1, high - 1, high, high // 2, high // 2 + 1, 2**24 + 1]
    return np.unique([value for value in values if low <= value <= high]).astype(dtype)


@dataclass(frozen=True)
class Outcome:
    """What one kernel left in its buffers, by slot."""

    arrays: dict[int, Array]
    source: Callable[[], str]


class Trial:
    def __init__(self, name: str, device: Device) -> None:
        #: Its backend is a `GuardedBackend`, and its capabilities are those that the switches left.
        self.device = device
        self.capabilities = device.capabilities
        # The legacy generator, since NumPy promises that only its streams stay the same.
        self.random = np.random.RandomState(zlib.crc32(name.encode()))
        self.checks = 0
        #: The checks that have failed so far. A case goes on after one, so that it reports them all.
        self.failures: list[Failure] = []
        self._question, self._answer = hashlib.sha256(), hashlib.sha256()
        self._samples: list[Array] = []

    def needs(self, condition: object, what: str) -> None:
        if not condition:
            raise Unsupported(f"needs {what}")

    def values(self, shape: Shape, dtype: Any = "float32", scale: float = 1.0) -> Array:
        """Normally distributed floats with no subnormals, or integers from the type's whole range."""
        dtype = named(dtype) if dtype in TABLE else np.dtype(dtype)
        if is_float(dtype):
            floats = np.asarray(self.random.standard_normal(shape) * scale).astype(dtype)
            return np.where(np.abs(floats) < limits(dtype).smallest_normal, dtype.type(0), floats)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(self.random.randint(low, int(high) + 1, shape, np.int64)).astype(dtype)

    def operands(self, count: int, shape: Shape, dtype: Any) -> list[Array]:
        """Values of many sizes. The first two operands start with every pair of the type's edge values."""
        dtype, size = np.dtype(dtype), int(np.prod(shape))
        arrays = []
        for _ in range(count):
            if dtype.kind == "f":
                sizes = np.where(np.arange(size) % 2, 3.0, 2.0 ** self.random.randint(-10, 11, size))
                array = (self.values((size,)) * sizes).astype(dtype)
                array[np.abs(array) < np.finfo(dtype).smallest_normal] = 0
            else:
                array = self.values((size,), dtype)
                if dtype.kind != "b":
                    array[::2] >>= self.random.randint(0, 8 * dtype.itemsize, len(array[::2])).astype(dtype)
            arrays.append(array)
        for array, edges in zip(arrays, np.meshgrid(*[edge_values(dtype)] * min(count, 2)), strict=False):
            array[: edges.size] = edges.ravel()[:size]
        return [array.reshape(shape) for array in arrays]

    @property
    def runtime(self) -> GuardedRuntime:
        runtime = self.device._session().open()
        assert isinstance(runtime, GuardedRuntime)
        return runtime

    def lower(self, blueprint: Blueprint) -> tuple[bytes, Blueprint]:
        blueprint = legalize(blueprint, self.capabilities)
        verify(blueprint, self.capabilities)
        return self.device._backend.lower(blueprint, self.device._info), blueprint

    def launch(self, blueprint: Blueprint, arrays: Sequence[Array], note: bool = True) -> Outcome:
        """Runs one kernel, with an array for each buffer. That of a buffer which is only written gives its size."""
        code, blueprint = self.lower(blueprint)
        runtime, source = self.runtime, lambda: self.device._backend.source(code)
        kernel = runtime.build(code, blueprint.signature, None)
        transfers = [Transfer(runtime.allocate(padded(array.nbytes)), array.nbytes) for array in arrays]
        given = [buffer.slot for buffer in blueprint.buffers if buffer.access != "write"]
        results = {b.slot: np.empty_like(arrays[b.slot], order="C") for b in blueprint.buffers if b.access != "read"}
        for slot in given if note else ():
            self.note_input(arrays[slot])
        launch = Launch(kernel, blueprint.signature, tuple(transfer.buffer for transfer in transfers))
        recording = runtime.record([launch], [transfers[slot] for slot in given], [transfers[slot] for slot in results])
        recording.run([as_bytes(arrays[slot]) for slot in given], [as_bytes(result) for result in results.values()])
        return Outcome(results, source)

    def expect(self, condition: object, otherwise: str) -> None:
        self.checks += 1
        if not condition:
            self.failures.append(Failure(otherwise))

    @contextmanager
    def hinting(self, hint: str) -> Iterator[None]:
        """Adds a likely cause to the last of the checks within it that fail."""
        earlier = len(self.failures)
        yield
        if len(self.failures) > earlier:
            last = self.failures.pop()
            self.failures.append(Failure(f"{last}. {hint}", last.source))

    def check(
        self,
        what: str,
        got: Array,
        want: Bounded | Array,
        source: Callable[[], str] = str,
        inputs: Sequence[Array] = (),
        compare: bool = True,
    ) -> None:
        """Checks every element. `inputs` are shown at the worst one, if they have the result's shape.

        Without `compare`, the result is one that not every device computes, so it is no part of the evidence.
        """
        want = want if isinstance(want, Bounded) else exact(want)
        self.expect(got.shape == want.value.shape, f"{what} has shape {got.shape}, not {want.value.shape}")
        if got.shape != want.value.shape:
            return
        if got.dtype.kind == "f":
            want = want.rounded(got.dtype)
        elif got.dtype.kind == "b":
            # NumPy takes any byte but 0 for true, and another kernel might not.
            got, want = got.view(np.uint8), want.map(lambda x: x.astype(np.int64))
        if compare:
            self._remember(got, want)
        count, at = worst_element(got, want)
        if count:
            self.failures.append(
                Failure(_mismatch(what, got, want, count, at, inputs), "" if self.failures else source())
            )

    def _remember(self, got: Array, want: Bounded) -> None:
        # A NaN's payload and a zero's sign may differ between right results.
        self._answer.update((np.where(np.isnan(got), np.nan, got + 0) if got.dtype.kind == "f" else got).tobytes())
        places = np.unique(np.linspace(0, got.size - 1, min(got.size, _SAMPLES)).astype(np.int64))
        values, low, high = (part.flat[places].astype(np.float64) for part in (got, want.low, want.high))
        self._samples.append(np.stack([values, np.nan_to_num(high - low)]))
        self._question.update(repr((got.shape, got.dtype.name)).encode())

    def note_input(self, array: Array) -> None:
        """Results are compared between machines only if their inputs were the same."""
        self._question.update(array.tobytes())

    def evidence(self) -> Evidence:
        values, widths = np.concatenate([np.empty((2, 0)), *self._samples], axis=1)
        return Evidence(self._question.hexdigest()[:16], self._answer.hexdigest()[:16], values, widths)


def _mismatch(what: str, got: Array, want: Bounded, count: int, at: tuple[int, ...], inputs: Sequence[Array]) -> str:
    def show(value: Array) -> str:
        return f"{int(value):#x}" if got.dtype == np.uint32 else str(got.dtype.type(value))

    text = f"{what}: {count:,} of {got.size:,} elements are wrong. "
    text += f"The worst, at {list(at)}, is {show(got[at])} and should be {show(want.value[at])}"
    if want.low[at] < want.high[at]:
        text += f" (from {show(want.low[at])} to {show(want.high[at])})"
    if operands := [str(array[at]) for array in inputs if array.shape == got.shape]:
        text += f", where the inputs are {', '.join(operands)}"
    if got.itemsize > 1 and got[at].tobytes() in poison(4).tobytes():
        text += ". It is the poison that the buffer started with: nothing wrote it, or it was read out of bounds"
    return text
