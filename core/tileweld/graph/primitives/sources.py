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


def chunks(values: Array, axis: int) -> Iterator[tuple[int, Array]]:
    """Cuts an array along an axis. Gives each piece with its first index."""
    count = max(1, _CHUNK * values.shape[axis] // values.size)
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
    """Reads each element once."""
    core = np.atleast_1d(_core(value))
    along = int(np.argmax(np.abs(core.strides) * (np.array(core.shape) > 1)))
    lines = [np.zeros(extent, FLOAT32) for extent in core.shape]
    low, high, squares, zeros = math.nan, math.nan, 0.0, 0
    for start, part in chunks(core, along):
        part = _as_float32(part)
        least, greatest = float(part.min()), float(part.max())
        if not math.isfinite(greatest - least):
            least, greatest = (float(find.reduce(part, None)) for find in (np.fmin, np.fmax))
            part = np.where(np.isfinite(part), part, 0)
        low, high = float(np.fmin(low, least)), float(np.fmax(high, greatest))
        sizes = np.abs(part)
        across = sizes.max(along, keepdims=True)
        for axis, peaks in enumerate(lines):
            others = tuple(at for at in range(core.ndim) if at != axis)
            if axis == along:
                peaks[start : start + part.shape[axis]] = sizes.max(others)
            else:
                np.maximum(peaks, across.max(others), out=peaks)
        flat = sizes.ravel("K")
        if not 1e-12 < max(-least, greatest) < 1e12:  # Its squares would leave float32's range.
            flat = flat.astype(np.float64)
        squares += float(np.einsum("i,i", flat, flat))
        zeros += int(np.count_nonzero(flat == 0))
    typical = math.sqrt(squares / core.size)
    return Extent(low, high, float(lines[0].max()), typical, tuple(lines[: value.ndim]), 2 * zeros >= core.size)


def _as_float32(values: Array) -> Array:
    """NumPy converts float16 one by one. Shifted into place, a finite one's bits are a float32 of 2⁻¹¹² times it."""
    if values.dtype == FLOAT16:
        bits = values.view(np.int16).astype(np.int32)
        if (bits & 0x7C00).max() < 0x7C00:
            return (bits << 13 & ~0x70000000).view(FLOAT32) * np.float32(2.0**112)
    return values.astype(FLOAT32, copy=False)


def _core(value: Array) -> Array:
    """Without what a broadcast view repeats."""
    return value[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]


def _unpickled(core: Array, shape: Shape, widened: bool) -> Constant:
    return Constant(core if core.shape == shape else np.broadcast_to(core, shape), widened)
