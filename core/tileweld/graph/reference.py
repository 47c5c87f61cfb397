"""Evaluates a graph in NumPy. Floats are float64 throughout, and only explicit casts round them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tileweld.dtypes import is_float
from tileweld.errors import InputError
from tileweld.graph.arrays import convert
from tileweld.graph.primitives import Constant
from tileweld.graph.tensor import RUN_STATE, Array, Computation, Tensor


def widen(value: Any) -> Array:
    value = np.asarray(value)
    return value.astype(np.float64, copy=False) if is_float(value.dtype) else value


def trace(tensors: Iterable[Tensor], known: Mapping[Tensor, Array]) -> Iterator[tuple[Tensor, Array]]:
    """Yields the tensors and all that they depend on with their values, inputs first, and frees dead values.

    `known` gives the inputs' values. It may give those of other tensors too, whose own inputs are then left alone.
    """
    needed = set(tensors)
    stack = list(needed)
    uses: Counter[Tensor] = Counter()
    while stack:
        if (tensor := stack.pop()) not in known:
            uses.update(tensor.inputs)
            stack.extend(set(tensor.inputs) - needed)
            needed.update(tensor.inputs)
    live: dict[Tensor, Array] = {}
    for tensor in sorted(needed, key=lambda tensor: tensor.serial):
        if tensor in known:
            value = known[tensor]
        else:
            with np.errstate(all="ignore"):
                value = tensor.op.reference(*(widen(live[source]) for source in tensor.inputs))
            for source in tensor.inputs:
                uses[source] -= 1
                if not uses[source]:
                    del live[source]
        # All the weights of a model come first, so they stay narrow until they are used.
        live[tensor] = value if isinstance(tensor.op, Constant) else widen(value)
        yield tensor, widen(live[tensor])


def values(tensors: Iterable[Tensor], known: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """Gives the values of any tensors, from those of the inputs."""
    wanted = set(tensors)
    return {tensor: value for tensor, value in trace(wanted, known) if tensor in wanted}


def bind(computation: Computation, feeds: Mapping[str, Any]) -> dict[Tensor, Array]:
    """Gives each input's value, in its own type."""
    if RUN_STATE in computation.inputs:
        feeds = {RUN_STATE: (0, 0), **feeds}
    if set(feeds) != set(computation.inputs):
        raise InputError(f"the graph takes the inputs {list(computation.inputs)}, but was given {list(feeds)}")
    known = {}
    for name, tensor in computation.inputs.items():
        known[tensor] = value = convert(
            feeds[name], computation.input_types.get(name, tensor.dtype), f"the input {name!r}"
        ).astype(tensor.dtype, copy=False)
        if value.shape != tensor.shape:
            raise InputError(f"the input {name!r} has shape {tensor.shape}, but was given shape {value.shape}")
    return known


def evaluate(computation: Computation, feeds: Mapping[str, Any]) -> dict[str, Array]:
    """Gives the outputs by name, with floats as float64. Raises if one of the computation's checks fails."""
    found = values(computation.results, bind(computation, feeds))
    for check in computation.checks:
        if found[check.failed].any():
            raise InputError(check.message)
    return {name: np.array(found[x], computation.host_types.get(name)) for name, x in computation.outputs.items()}
