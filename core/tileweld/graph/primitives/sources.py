"""Primitives with no inputs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tileweld.errors import GraphError
from tileweld.graph.dtypes import FLOAT16, FLOAT32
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
    #: Of a sample: the root mean square, and the median of the sizes that aren't 0.
    typical: float
    median: float


#: A prime, so that the samples seldom all fall in one column.
_SAMPLES = 1021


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
        core = self.value[(*(slice(None) if stride else slice(1) for stride in self.value.strides), ...)]
        return _unpickled, (core, self.value.shape, self.widened)

    def __repr__(self) -> str:
        content = repr(self.value.item()) if self.value.size == 1 else f"at {id(self):#x}"
        return f"Constant({self.value.dtype}{list(self.value.shape)} {content})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return self.value.shape, FLOAT32 if self.widened else self.value.dtype

    def reference(self, *inputs: Array) -> Array:
        return self.value

    @property
    def extent(self) -> Extent:
        if Extent not in (notes := notes_on(self.value)):
            notes[Extent] = self._measured()
            page_out(self.value)
        return notes[Extent]

    def _measured(self) -> Extent:
        value = ends = self.value
        if value.dtype == FLOAT16:
            # NumPy compares float16 one by one. As integers, its bits are in the order of size for each sign.
            signed, unsigned = value.view(np.int16), value.view(np.uint16)
            ends = np.array([signed.max(), unsigned.max()]).astype(np.uint16).view(FLOAT16)
            ends = ends if ends[1] < 0 < ends[0] else value
        low, high = (float(find.reduce(ends, None, initial=np.nan)) for find in (np.fmin, np.fmax))
        peak = max(-low, high)
        if not np.isfinite(peak):
            peak = float(np.abs(value).max(initial=0, where=np.isfinite(value)))
        sample = np.nan_to_num(np.array(value.flat[:: value.size // _SAMPLES + 1], np.float64), posinf=0, neginf=0)
        sizes = np.sort(np.abs(sample[sample != 0])) if sample.any() else np.array([peak])
        return Extent(low, high, peak, float(np.sqrt(np.mean(sample**2))) or peak, float(sizes[sizes.size // 2]))


def _unpickled(core: Array, shape: Shape, widened: bool) -> Constant:
    return Constant(core if core.shape == shape else np.broadcast_to(core, shape), widened)
