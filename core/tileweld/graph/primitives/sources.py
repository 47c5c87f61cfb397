"""Primitives with no inputs."""

from dataclasses import dataclass

import numpy as np

from tileweld.errors import GraphError
from tileweld.graph.tensor import Array, Shape, Tensor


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


@dataclass(frozen=True, eq=False, repr=False)
class Constant:
    #: Read-only, and perhaps a strided or broadcast view. Whoever made it leaves its memory alone.
    value: Array

    KEY = "Constant()"

    def __post_init__(self) -> None:
        value = np.asarray(self.value)
        if value.flags.writeable:
            value = value.view()
            value.flags.writeable = False
        object.__setattr__(self, "value", value)

    def __repr__(self) -> str:
        content = repr(self.value.item()) if self.value.size == 1 else f"at {id(self):#x}"
        return f"Constant({self.value.dtype}{list(self.value.shape)} {content})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return self.value.shape, self.value.dtype

    def reference(self, *inputs: Array) -> Array:
        return self.value
