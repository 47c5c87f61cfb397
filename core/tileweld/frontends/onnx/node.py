"""What the converter of an ONNX operator is written with.

A value is an array on the host, of its own type, if it doesn't depend on what a run is given: so shape arithmetic is
exact in int64. Otherwise it is a tensor, and int64 is held as int32.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tileweld.errors import GraphError, LimitError, ModelError, TileweldError
from tileweld.graph import Graph, arrays, ops
from tileweld.graph.dtypes import DTYPES, FLOAT32, INT32
from tileweld.graph.graph import anywhere
from tileweld.graph.ops.call import apply
from tileweld.graph.primitives import Constant, Input
from tileweld.graph.tensor import Array, Check, Computation, Tensor, check_limits

INT64 = np.dtype("int64")
#: The types that a model may compute with on a device.
DEVICE_TYPES = (*DTYPES, INT64)


@dataclass(frozen=True, eq=False)
class NodeInfo:
    op_type: str
    name: str
    opset: int
    attributes: Mapping[str, Any]
    #: An empty name is an input that was left out, or an output that nothing uses.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Whether it depends on the values of the model's inputs.
    varies: bool
    #: The ranks of those inputs that are initializers, by position.
    ranks: Mapping[int, int]

    @property
    def label(self) -> str:
        return f"{self.op_type} node {self.name or next(filter(None, self.outputs))!r}"


@dataclass(eq=False)
class Value:
    """A value of the model, with the type that it has there. It has an array, a tensor, or both."""

    dtype: np.dtype
    array: Array | None = None
    tensor: Tensor | None = None
    name: str = ""
    #: An input that decides a shape has an array, but kernels that read it still get it from the run.
    is_input: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        source = self.tensor if self.array is None else self.array
        assert source is not None
        return source.shape


class ImportedGraph(Graph):
    """A graph that may compute int64 values in int32, and then has each run check that they fit."""

    def __init__(self) -> None:
        super().__init__()
        self.guards: dict[Tensor, Check] = {}
        self.host_types: dict[str, np.dtype] = {}

    def computation(self) -> Computation:
        plain = super().computation()
        return Computation(plain.inputs, plain.outputs, plain.checks, dict(self.host_types))

    def _check(self, x: Tensor) -> Check | None:
        return self.guards.get(x) or super()._check(x)

    def tensor_of(self, value: Value) -> Tensor:
        if value.tensor is None:
            if value.dtype not in DEVICE_TYPES:
                raise GraphError(f"{value.name!r} is {value.dtype}, which Tileweld lacks. Export the model without it")
            if value.is_input:
                value.tensor = self.input(value.name, value.shape, INT32 if value.dtype == INT64 else value.dtype)
            else:
                assert value.array is not None
                value.tensor = apply(Constant(_narrowed(value.array, value.name)), name=value.name)
        return value.tensor


def _narrowed(array: Array, name: str) -> Array:
    if array.dtype != INT64:
        return array
    check_limits(array.shape)
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    try:
        return np.broadcast_to(arrays.convert(core, INT32, repr(name)), array.shape)
    except GraphError as error:
        raise LimitError(f"{error}, and a device computes int64 in int32. Keep such values out of the model") from None


class Node:
    """A node, with the values of its inputs."""

    def __init__(self, info: NodeInfo, values: Sequence[Value | None], graph: ImportedGraph, on_host: bool) -> None:
        self.info, self.opset, self.values, self.graph = info, info.opset, values, graph
        #: Whether all inputs are arrays. The tensors that the converter builds may then be evaluated in NumPy.
        self.on_host = on_host
        #: For that evaluation, the arrays that tensors stand in for because their types are not a tensor's.
        self.stand_ins: dict[Tensor, Array] = {}
        #: The type that a result has in the model if a tensor can't: that of the first input, unless it is set.
        self.wide_type = values[0].dtype if values and values[0] is not None else None

    def has(self, position: int) -> bool:
        return position < len(self.values) and self.values[position] is not None

    def value(self, position: int) -> Value:
        if position >= len(self.values) or (value := self.values[position]) is None:
            raise GraphError(f"input {position} is missing. Export the model again")
        return value

    def __getitem__(self, position: int) -> Tensor:
        value = self.value(position)
        if not self.on_host or value.array is None:
            return self.graph.tensor_of(value)
        if value.dtype in DTYPES:
            return apply(Constant(value.array), name=value.name) if value.is_input else self.graph.tensor_of(value)
        stand_in = apply(Input(value.name, value.shape, FLOAT32 if value.dtype.kind == "f" else INT32), name=value.name)
        self.stand_ins[stand_in] = value.array
        return stand_in

    def get(self, position: int, default: Any = None) -> Any:
        return self[position] if self.has(position) else default

    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.values))]

    def array(self, position: int) -> Array:
        """The value of an input that the converter has listed in `by_value`."""
        array = self.value(position).array
        assert array is not None
        return array

    def integers(self, position: int, default: Sequence[int] | None = None) -> Any:
        """An input that is a list of integers, or else the attribute that held them in earlier opsets."""
        if not self.has(position):
            return default
        if (array := self.array(position)).dtype.kind not in "iu":
            raise GraphError(f"{self.value(position).name!r} must hold integers, but is {array.dtype}")
        return array.ravel().tolist()

    def exactly(self, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        """Applies arithmetic that could take an int64 beyond int32, and has each run make sure that it didn't."""
        result = function(*operands)
        if self.wide_type == INT64 and result.dtype == INT32 and not self.on_host and result not in operands:
            # A result that wrapped is off by a multiple of 2³², far more than float32's error.
            estimate = function(*(ops.cast(x, FLOAT32) for x in operands))
            self.guard(result, abs(estimate - ops.cast(result, FLOAT32)) < 2.0**30)
        return result

    def guard(self, result: Tensor, fits: Tensor) -> None:
        message = f"{self.info.label}: an int64 result doesn't fit the device's 32-bit integers. Pass smaller values"
        self.graph.guards[result] = Check(anywhere(~fits), message)


Result = Tensor | Array | Value
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    #: Takes the `Node`, and its attributes by keyword. Gives its output, or a sequence of them.
    convert: Callable[..., Result | Sequence[Result | None]]
    #: All that it understands. Any other attribute is refused.
    attributes: frozenset[str] = frozenset()
    #: The positions of the inputs whose values decide a shape.
    by_value: tuple[int, ...] = ()
    #: Names the features of a node that it can't convert, as far as they show before the shapes are known.
    lacks: Callable[[NodeInfo], Iterable[str]] = lambda _: ()
    #: The positions of the inputs of which only the shape or the type matters.
    unread: tuple[int, ...] = ()

    def read(self, inputs: Sequence[str]) -> list[str]:
        return [name for position, name in enumerate(inputs) if name and position not in self.unread]


CONVERTERS: dict[str, Converter] = {}


def converts(
    *op_types: str,
    by_value: tuple[int, ...] = (),
    lacks: Callable[[NodeInfo], Iterable[str]] = lambda _: (),
    unread: tuple[int, ...] = (),
    shared: Iterable[str] = (),
) -> Callable[[_Function], _Function]:
    """Registers a converter. Its keyword-only parameters, and `shared` ones for its `**`, are its attributes."""

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        names = frozenset((*shared, *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)))
        CONVERTERS.update(dict.fromkeys(op_types, Converter(function, names, by_value, lacks, unread)))
        return function

    return register


def one_of(**choices: Sequence[Any]) -> Callable[[NodeInfo], Iterable[str]]:
    """Refuses all other values of these attributes."""
    return lambda info: [
        f"{name}={value!r}" for name, value in info.attributes.items() if name in choices and value not in choices[name]
    ]


def plugin_converter(domain: str, op_type: str) -> Converter | None:
    from tileweld.plugin import OnnxNode, registry

    offered = registry.installed().converters
    if (function := offered.get((domain, op_type)) or offered.get((domain or "ai.onnx", op_type))) is None:
        return None

    def convert(node: Node, /, **attributes: Any) -> Sequence[Tensor]:
        # A plugin's arithmetic isn't known to work on arrays of other types.
        inputs = tuple(None if value is None else node.graph.tensor_of(value) for value in node.values)
        try:
            made = function(OnnxNode(op_type, node.info.name, node.opset, attributes, inputs, node.graph))
        except TileweldError:
            raise
        except Exception as error:
            raise ModelError(
                f"{node.info.label}: its plugin failed with {error!r}. Tell the plugin's author"
            ) from error
        results = list(made) if isinstance(made, list | tuple) else [made]
        if not all(isinstance(x, Tensor) and x.origin.scope is node.graph._scope for x in results):
            raise ModelError(f"{node.info.label}: its plugin gave {made!r}, but must give tensors of node.graph")
        return results

    return Converter(convert)
