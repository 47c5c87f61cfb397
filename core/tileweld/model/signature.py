"""Holds what a run is given against what the model declares."""

from collections.abc import Mapping

import numpy as np

from tileweld.dtypes import carrier
from tileweld.errors import InputError, ModelError
from tileweld.frontends.common.source import Shapes, TensorInfo
from tileweld.graph.sizes import same
from tileweld.graph.tensor import Array, Shape
from tileweld.runtime import feeds


class Disagreement(InputError, ModelError):
    """The model fails, and the likely cause is that two inputs differ in a size that they should share."""


def dispute(inputs: Mapping[str, TensorInfo], shapes: Shapes) -> str:
    """Files name their sizes loosely, so two inputs that differ in one are at fault only if the model fails."""
    first: dict[str, tuple[str, int]] = {}
    for name, shape in shapes.items():
        for dim, size in zip(inputs[name].shape or (), shape, strict=False):
            if isinstance(dim, str):
                other, length = first.setdefault(dim, (name, size))
                if not same([length], [size]):
                    return f"Input {name!r} makes {dim} = {size}, but input {other!r} makes it {length}"
    return ""


def as_declared(array: Array, info: TensorInfo) -> Array:
    what = f"Input {info.name!r}"
    if array.dtype == info.dtype:
        return np.asarray(array, order="C")
    is_numpys = hasattr(np, info.dtype.name)
    checked = feeds.cast(feeds.as_array(array, what), info.dtype if is_numpys else carrier(info.dtype), what)
    return checked.astype(info.dtype, copy=False)


def check_shape(info: TensorInfo, shape: Shape) -> None:
    def fits(candidate: Shape) -> bool:
        pairs = zip(info.shape or (), candidate, strict=False)
        return len(candidate) == len(info.shape or ()) and all(a == b or not isinstance(a, int) for a, b in pairs)

    if info.shape is None or fits(shape):
        return
    # It may lack its batch axis, or be an image in the other layout.
    guesses = [shape, (1, *shape)]
    guesses += [(g[0], *turned) for g in guesses if len(g) == 4 for turned in ((g[3], *g[1:3]), (*g[2:], g[1]))]
    meant = next(filter(fits, guesses), None)
    hint = "Pass an array of that shape" if meant is None else feeds.shape_hint(shape, meant)
    raise InputError(f"Input {info.name!r} has shape {shape}, but the model takes {info.shape}. {hint}")
