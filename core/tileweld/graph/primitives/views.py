"""Primitives that only move elements. Kernels fold them into the addresses of their loads."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tileweld.dtypes import INDICES
from tileweld.errors import GraphError, InputError
from tileweld.graph.primitives.rules import broadcasts, common_type, require_type
from tileweld.graph.sizes import is_at_most, is_exactly, is_fixed
from tileweld.graph.tensor import Array, Shape, Tensor


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    KEY = "Reshape(shape={shape})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        (x,) = inputs
        if math.prod(self.shape) != x.size:
            raise GraphError(f"{x} has {x.size} elements, but shape {self.shape} has {math.prod(self.shape)}")
        return self.shape, x.dtype

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].reshape(self.shape)


@dataclass(frozen=True)
class Permute:
    """Axis i of the result is axis `axes[i]` of the input."""

    axes: tuple[int, ...]

    KEY = "Permute(axes={axes})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        (x,) = inputs
        if sorted(self.axes) != list(range(x.ndim)):
            raise GraphError(f"the axes {self.axes} must name each of the {x.ndim} axes of {x} once")
        return tuple(x.shape[axis] for axis in self.axes), x.dtype

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)


@dataclass(frozen=True)
class Broadcast:
    """As `numpy.broadcast_to`: the input may have fewer axes."""

    shape: Shape

    KEY = "Broadcast(shape={shape})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        (x,) = inputs
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        if x.ndim > len(self.shape) or not all(broadcasts(*pair) for pair in pairs):
            raise GraphError(f"{x} doesn't broadcast to shape {self.shape}: only axes of size 1 can grow")
        return self.shape, x.dtype

    def reference(self, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], self.shape)


@dataclass(frozen=True)
class Slice:
    """Index i of an axis reads `start + i * step`, which is always within the input. A step may be negative."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shape: Shape

    KEY = "Slice(starts={starts}, steps={steps}, shape={shape})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        (x,) = inputs
        for start, step, count, extent in zip(self.starts, self.steps, self.shape, x.shape, strict=True):
            if (
                is_fixed(start, count, extent)
                and count
                and not (0 <= start < extent and 0 <= start + (count - 1) * step < extent)
            ):
                raise GraphError(f"{count} elements from {start} in steps of {step} leave an axis of {x}")
        return self.shape, x.dtype

    def reference(self, *inputs: Array) -> Array:
        # The ellipsis keeps a result of rank 0 an array.
        onwards: Any = (*(slice(start, None, step) for start, step in zip(self.starts, self.steps, strict=True)), ...)
        counted: Any = (*map(slice, self.shape), ...)
        return inputs[0][onwards][counted]


@dataclass(frozen=True)
class Pad:
    """Takes the tensor, and a tensor of rank 0 that the border is filled with."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    KEY = "Pad(before={before}, after={after})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        x, fill = inputs
        if fill.ndim:
            raise GraphError(f"the fill value {fill} must be a scalar")
        if not all(is_at_most(0, width) for width in (*self.before, *self.after)):
            raise GraphError(f"the padding of {x} can't be negative, but is {self.before} and {self.after}")
        return tuple(map(sum, zip(self.before, x.shape, self.after, strict=True))), common_type(inputs)

    def reference(self, *inputs: Array) -> Array:
        x, fill = inputs
        shape = tuple(map(sum, zip(self.before, x.shape, self.after, strict=True)))
        result = np.full(shape, fill, np.result_type(x, fill))
        result[tuple(slice(start, start + extent) for start, extent in zip(self.before, x.shape, strict=True))] = x
        return result


@dataclass(frozen=True)
class Concat:
    axis: int

    KEY = "Concat(axis={axis})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        first, axis = inputs[0], self.axis
        head, tail = first.shape[:axis], first.shape[axis + 1 :]
        for x in inputs:
            if x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (head, tail):
                raise GraphError(f"the shapes of {first} and {x} may differ only on axis {axis}")
        return (*head, sum(x.shape[axis] for x in inputs), *tail), common_type(inputs)

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Gather:
    """Takes the tensor and indices, whose axes replace `axis`.

    A negative index counts from the end, and one that is still out of range is clamped.
    """

    axis: int
    #: False where an operator has made the indices itself, or checks them with a message of its own.
    checked: bool = field(default=True, compare=False, repr=False)

    KEY = "Gather(axis={axis})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        x, indices = inputs
        require_type(indices, INDICES)
        if is_exactly(x.shape[self.axis], 0) and indices.size:
            raise GraphError(f"axis {self.axis} of {x} is empty, so every index of {indices} is out of range")
        return (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]), x.dtype

    def reference(self, *inputs: Array) -> Array:
        x, indices = inputs
        return np.take(x, np.where(indices < 0, indices + x.shape[self.axis], indices), self.axis, mode="clip")


@dataclass(frozen=True)
class Materialize:
    """The identity, whose result is always written out densely, unless it is a constant."""

    KEY = "Stored()"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        (x,) = inputs
        return x.shape, x.dtype

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class Require:
    """The first operand, in a run that fails with `message` if the second, a single bool, is true.

    `Graph.computation` makes a `Check` of it, and simplifying then drops it.
    """

    message: str

    KEY = "Require()"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return inputs[0].shape, inputs[0].dtype

    def reference(self, *inputs: Array) -> Array:
        if inputs[1].any():
            raise InputError(self.message)
        return inputs[0]
