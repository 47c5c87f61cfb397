"""The graph that a user builds."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tileweld.dtypes import as_dtype
from tileweld.errors import GraphError
from tileweld.graph.lengths import at_lengths
from tileweld.graph.measure import Measure
from tileweld.graph.ops import call
from tileweld.graph.ops.checks import anywhere
from tileweld.graph.primitives import Constant, Gather, Input, Require
from tileweld.graph.reference import evaluate
from tileweld.graph.sizes import Size, is_fixed
from tileweld.graph.tensor import RUN_STATE, Array, Check, Computation, Origin, Scope, Tensor, ancestors, check_limits


class Graph:
    """Typed inputs, constants and named outputs. The operators between them are functions, such as `tw.relu`."""

    _resident = False

    def __init__(self) -> None:
        self._scope = Scope()
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}

    def __repr__(self) -> str:
        return f"Graph(inputs={list(self._inputs)}, outputs={list(self._outputs)})"

    def __getstate__(self) -> tuple[list[Tensor], dict[str, Any]]:
        """Pickle meets each tensor after its inputs, so however deep the graph is, it doesn't recurse."""
        return ancestors([*self._inputs.values(), *self._outputs.values()]), vars(self)

    def __setstate__(self, state: tuple[list[Tensor], dict[str, Any]]) -> None:
        vars(self).update(state[1])

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        return MappingProxyType(self._outputs)

    def input(self, name: str, shape: Sequence[int | Size], dtype: DTypeLike = "float32") -> Tensor:
        """Adds a tensor whose value each run is given. A size may be a `Dim`, or arithmetic on those."""
        with call.acting_as(Origin("input", self._scope), f"input {name!r}"):
            _check_name(name, self._inputs)
            op = Input(name, call.sizes(shape, least=0), as_dtype(dtype), self._resident)
            self._inputs[name] = call.apply(op, name=name)
        return self._inputs[name]

    def constant(
        self, value: ArrayLike, dtype: DTypeLike | None = None, name: str = "", *, copy: bool = True
    ) -> Tensor:
        """Adds a copy of an array. Unless `dtype` says otherwise, float64 becomes float32, and int64 int32.

        With `copy=False`, leave the array unchanged for as long as the graph and its Programs are in use.
        """
        with call.acting_as(Origin("constant", self._scope)):
            return call.constant(value, None if dtype is None else as_dtype(dtype), name, copy)

    def output(self, name: str, tensor: Tensor) -> Tensor:
        """Names a tensor that each run gives back."""
        with call.acting_as(Origin("output", self._scope), f"output {name!r}"):
            _check_name(name, self._outputs)
            if not isinstance(tensor, Tensor):
                raise GraphError(f"an output must be a tensor, but is a {type(tensor).__name__}")
            if tensor.origin.scope is not self._scope:
                raise GraphError(f"{tensor} belongs to another graph. Build all of its tensors in one Graph")
            check_limits(tensor.shape)
        self._outputs[name] = tensor
        return tensor

    def computation(self) -> Computation:
        """The graph as it stands, for the compiler's later stages."""
        if not self._outputs:
            raise GraphError("the graph has no outputs. Name one with graph.output(name, tensor)")
        order = ancestors(self._outputs.values())
        checks = tuple(check for x in order if (check := self._check(x)) is not None)
        state = {x.name: x for x in order if isinstance(x.op, Input) and x.name == RUN_STATE}
        return Computation(self._inputs | state, dict(self._outputs), checks, guards=dict(self._scope.guards))

    def _check(self, x: Tensor) -> Check | None:
        """What a run must make sure of, if it computes x."""
        if isinstance(x.op, Require):
            return Check(x.inputs[1], x.op.message)
        if not isinstance(x.op, Gather) or not x.op.checked:
            return None
        source, indices = x.inputs
        extent = source.shape[x.op.axis]
        if isinstance(indices.op, Constant) and is_fixed(extent):
            return None
        with call.acting_as(Origin("check", self._scope)):
            return Check(
                anywhere((indices < -extent) | (indices >= extent)),
                f"{x.origin.operator}: an index in {indices} is out of range for axis {x.op.axis} of {source}. "
                f"Indices must be from {-extent} to {extent - 1}",
            )


def _check_name(name: str, taken: Mapping[str, Tensor]) -> None:
    if not isinstance(name, str) or not name:
        raise GraphError("the first argument must be a name: a string that isn't empty")
    if name in taken:
        raise GraphError("the graph already has one of that name. Choose another")


def reference(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, Array]:
    """Computes the outputs in NumPy, with no device. Floats come as float64, and only explicit casts round them."""
    if (inputs := Measure(computation := graph.computation())).dims:
        shapes = {name: np.shape(feeds[name]) for name in graph.inputs if name in feeds}
        if shapes.keys() == graph.inputs.keys():
            computation = at_lengths(computation, inputs.lengths(shapes))
    return evaluate(computation, feeds)
