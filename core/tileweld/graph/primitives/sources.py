"""Primitives with no inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tileweld.dtypes import FLOAT16, FLOAT32
from tileweld.errors import GraphError
from tileweld.graph.tensor import Array, Shape, Tensor
from tileweld.memo import notes_on, page_out


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    dtype: np.dtype
    #: Whether it may be weights, as any tensor on PyTorch's device may. It only steers how products are fused.
    resident: bool = False

    KEY = "Input(name={name!r})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return self.shape, self.dtype

    def reference(self, *inputs: Array) -> Array:
        raise GraphError(f"the input {self.name!r} has no value. Add it to the feeds")


class Extent(NamedTuple):
    """How large a float constant's values are."""

    #: Infinities count here, and only finite values below. NaN never does.
    low: float
    high: float
    peak: float
    #: The root mean square.
    typical: float
    #: For each axis, the peak at each of its indices: of each row, each column or each channel.
    lines: tuple[Array, ...] = ()
    #: Whether at least half of its values are 0.
    sparse: bool = False

    def is_faint(self, axis: int) -> bool:
        """Whether one of an axis's lines, zeros apart, lies wholly below float16's normal numbers."""
        peaks = self.lines[axis]
        return bool(((peaks > 0) & (peaks < np.finfo(FLOAT16).smallest_normal)).any())


#: Elements that stay in a CPU's cache through several passes.
_CHUNK = 2**17
#: Threads measure constants side by side. They wait for Python's lock after each pass, so they take longer ones.
_MEASURED_CHUNK = 2**19


def chunks(values: Array, axis: int, size: int = _CHUNK) -> Iterator[tuple[int, Array]]:
    """Cuts an array along an axis. Gives each piece with its first index."""
    count = max(1, size * values.shape[axis] // values.size)
    for start in range(0, values.shape[axis], count):
        yield start, values[(slice(None),) * axis + (slice(start, start + count),)]


@dataclass(frozen=True, eq=False, repr=False)
class Constant:
    #: Read-only, and perhaps a strided or broadcast view. Whoever made it leaves its memory alone.
    value: Array
    #: Whether it is float32, though the host holds it in another width.
    widened: bool = False

    KEY = "Constant()"

    def __post_init__(self) -> None:
        value = np.asarray(self.value)
        if value.flags.writeable:
            value = value.view()
            value.flags.writeable = False
        object.__setattr__(self, "value", value)

    def __reduce__(self) -> tuple[Any, ...]:
        """NumPy would write out all that a broadcast view repeats."""
        return _unpickled, (_core(self.value), self.value.shape, self.widened)

    def __repr__(self) -> str:
        content = repr(self.value.item()) if self.value.size == 1 else f"at {id(self):#x}"
        return f"Constant({self.value.dtype}{list(self.value.shape)} {content})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return self.value.shape, FLOAT32 if self.widened else self.value.dtype

    def reference(self, *inputs: Array) -> Array:
        return self.value

    @property
    def core(self) -> Array:
        """Without what a broadcast view repeats."""
        return _core(self.value)

    def with_core(self, core: Array) -> "Constant":
        return _unpickled(core, self.value.shape, False)

    @property
    def extent(self) -> Extent:
        if Extent not in (notes := notes_on(self.value)):
            notes[Extent] = _measured(self.value)
            page_out(self.value)
        return notes[Extent]


def _measured(value: Array) -> Extent:
    """Reads each element once. NumPy compares float16 one by one, but a float's bits are in the order of its size."""
    core = np.atleast_1d(_core(value))
    order = np.argsort(-np.abs(core.strides) * (np.array(core.shape) > 1), kind="stable")
    core = core.transpose(order)  # As it lies in memory.
    dtype = FLOAT16 if core.dtype == FLOAT16 else FLOAT32
    word, inner = np.dtype(f"i{dtype.itemsize}"), tuple(range(1, core.ndim))
    parts = [*chunks(core, 0, _MEASURED_CHUNK)]
    room, wide_room = np.empty(parts[0][1].shape, word), np.empty(parts[0][1].size, np.int32)
    lines = [np.zeros(extent, word) for extent in core.shape]
    ends, squares, nonzero = list[float](), 0.0, 0
    for start, part in parts:
        part = part.astype(dtype, copy=False)
        sizes = np.bitwise_and(part.view(word), np.iinfo(word).max, out=room[: len(part)])
        peaks = sizes.max(inner, out=lines[0][start : start + len(part)])
        if math.isfinite(peaks.max().view(dtype)):
            ends += _finite_ends(part)
        else:
            ends += [float(find.reduce(part, None)) for find in (np.fmin, np.fmax)]
            sizes[~np.isfinite(part)] = 0
            sizes.max(inner, out=peaks)
        across = sizes.max(0, keepdims=True) if inner else sizes
        for axis in inner:
            others = tuple(at for at in range(core.ndim) if at != axis)
            np.maximum(lines[axis], across.max(others), out=lines[axis])
        nonzero += int(np.count_nonzero(sizes))
        squares += _sum_of_squares(sizes.ravel(), float(peaks.max().view(dtype)), wide_room[: sizes.size])
    low, high = (float(find.reduce(ends)) for find in (np.fmin, np.fmax))
    lines = [lines[at].view(dtype).astype(FLOAT32, copy=False) for at in np.argsort(order)]
    typical, is_sparse = math.sqrt(squares / core.size), 2 * nonzero <= core.size
    return Extent(low, high, float(lines[0].max()), typical, tuple(lines[: value.ndim]), is_sparse)


def _finite_ends(values: Array) -> list[float]:
    """The least and the greatest are among these. As unsigned integers, negative floats come after all others."""
    signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
    ends = [signed.max().view(values.dtype), unsigned.max().view(values.dtype)]
    if not ends[1] < 0 < ends[0]:
        ends.append(unsigned.min().view(values.dtype))
    return [*map(float, ends)]


def _sum_of_squares(sizes: Array, peak: float, room: Array) -> float:
    """`sizes` has the bits of finite floats with no sign. `room` has as many int32s, and is overwritten."""
    if sizes.itemsize == 2:
        # NumPy converts float16 one by one. Shifted into place, its bits are a float32 of 2⁻¹¹² times it.
        np.copyto(room, sizes)
        flat = np.left_shift(room, 13, out=room).view(FLOAT32)
        flat *= np.float32(2.0**112)
    else:
        flat = sizes.view(FLOAT32)
    if not 1e-12 < peak < 1e12:  # Its squares would leave float32's range.
        flat = flat.astype(np.float64)
    return float(np.dot(flat, flat))


def _core(value: Array) -> Array:
    """Without what a broadcast view repeats."""
    return value[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]


def _unpickled(core: Array, shape: Shape, widened: bool) -> Constant:
    return Constant(core if core.shape == shape else np.broadcast_to(core, shape), widened)
