"""What the converter of an ONNX operator is written with.

A value is an array on the host, of its own type, if it doesn't depend on what a run is given: shape arithmetic, for
one. Otherwise it is a tensor, of the type that carries its own.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tileweld.dtypes import FLOAT64, INT64, UINT32, UINT64, carrier
from tileweld.errors import GraphError, ModelError, TileweldError
from tileweld.frontends.common.graph import SourceGraph
from tileweld.frontends.common.types import carried
from tileweld.graph import ops
from tileweld.graph.ops.call import apply, constant
from tileweld.graph.ops.ratios import Ratio, as_tensor, rounded
from tileweld.graph.primitives import Constant, Input
from tileweld.graph.sizes import Size
from tileweld.graph.tensor import Array, Tensor


@dataclass(frozen=True, eq=False)
class NodeInfo:
    op_type: str
    name: str
    opset: int
    attributes: Mapping[str, Any]
    #: An empty name is an input that was left out, or an output that nothing uses.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Whether its results can differ between the runs of one Program.
    varies: bool

    @property
    def label(self) -> str:
        return f"{self.op_type} node {self.name or next(filter(None, self.outputs))!r}"


@dataclass(frozen=True)
class Quantized:
    """The bytes that a value was dequantized from. The scale and the zero point are scalars, or vary along `axis`."""

    codes: Tensor
    scale: Tensor
    zero_point: Any
    axis: int | None


@dataclass(eq=False)
class OnnxValue:
    """A value of the model, with the type that it has there. It has an array, a tensor, or both; or else items."""

    dtype: np.dtype
    array: Array | None = None
    tensor: Tensor | None = None
    name: str = ""
    #: An input that decides a shape has an array, but kernels that read it still get it from the run.
    is_input: bool = False
    #: Those of a sequence, or the one or none of an optional.
    items: tuple[Any, ...] | None = None
    #: Between the stages of a run, the DeviceArray that holds it.
    resident: Any = None
    quantized: Quantized | None = None
    #: In place of an array, one of objects, among which are symbolic sizes.
    sizes: Array | None = None

    def __post_init__(self) -> None:
        if self.array is not None and self.array.dtype == object:  # Kernels get these from the run's lengths.
            self.array, self.sizes, self.is_input = None, self.array, False

    @property
    def shape(self) -> tuple[int, ...]:
        if self.items is not None:
            raise GraphError(f"{self.name!r} is a sequence, where a tensor is needed")
        return next(x for x in (self.array, self.sizes, self.tensor, self.resident) if x is not None).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return repr(self.name)

    @property
    def parts(self) -> list["OnnxValue"]:
        return [self] if self.items is None else [part for item in self.items for part in item.parts]

    def on_host(self) -> Array:
        if self.sizes is not None:
            return np.array([*map(int if self.dtype.kind in "iu" else float, self.sizes.flat)], self.dtype).reshape(
                self.shape
            )
        if self.array is None and self.resident is None:
            raise GraphError(
                f"the value of {self.name!r} shows only in a run, so no one Program does it. Use Model.run"
            )
        return self.resident.numpy() if self.array is None else self.array


@dataclass(frozen=True)
class Typed:
    """A converter's result whose type in the model isn't that of the node's first input."""

    tensor: Tensor
    dtype: np.dtype | None
    quantized: Quantized | None = None


#: Gives the results of a subgraph's Network, from its inputs and what it captures.
Call = Callable[[Any, Mapping[str, OnnxValue]], list[OnnxValue]]


def tensor_of_sizes(sizes: Array, dtype: np.dtype) -> Tensor:
    scalars = [as_tensor(size) if isinstance(size, Ratio) else constant(size, dtype) for size in sizes.flat]
    return ops.reshape(ops.stack(scalars), sizes.shape)


class ImportedGraph(SourceGraph):
    def __init__(self) -> None:
        super().__init__()
        #: How often each node has drawn random numbers: more than once in a loop.
        self.draws: Counter[NodeInfo] = Counter()
        #: Whether a product has run on bytes. What follows differs from the model's floats in the last bits anyway.
        self.requantizes = False

    def tensor_of(self, value: OnnxValue) -> Tensor:
        if value.tensor is None:
            shape = value.shape
            if value.is_input:
                value.tensor = self.typed_input(value.name, shape, value.dtype)
            elif value.sizes is not None:
                value.tensor = tensor_of_sizes(value.sizes, carrier(value.dtype))
            else:
                value.tensor = apply(Constant(carried(value.on_host())), name=value.name)
        return value.tensor


class Node:
    """A node, with the values of its inputs."""

    def __init__(
        self, info: NodeInfo, values: Sequence[OnnxValue | None], graph: ImportedGraph, on_host: bool, call: Call
    ) -> None:
        self.info, self.opset, self.values, self.graph, self.call = info, info.opset, list(values), graph, call
        #: Whether all inputs are arrays. The tensors that the converter builds may then be evaluated in NumPy.
        self.on_host = on_host
        #: For that evaluation, the arrays that tensors stand in for, so that NumPy computes in their own type.
        self.stand_ins: dict[Tensor, Array] = {}
        #: The type that a result has in the model, which its tensor may only carry: the first input's, unless set.
        self.wide_type = values[0].dtype if values and values[0] is not None else None

    def has(self, position: int) -> bool:
        return position < len(self.values) and self.values[position] is not None

    def value(self, position: int) -> OnnxValue:
        if position >= len(self.values) or (value := self.values[position]) is None:
            raise GraphError(f"input {position} is missing. Export the model again")
        return value

    def __getitem__(self, position: int) -> Tensor:
        return self.tensor_of(self.value(position))

    def tensor_of(self, value: OnnxValue) -> Tensor:
        if not self.on_host or value.array is None:
            return self.graph.tensor_of(value)
        if value.dtype not in (INT64, UINT64, UINT32, FLOAT64):
            return self.graph.tensor_of(
                OnnxValue(value.dtype, value.array, name=value.name) if value.is_input else value
            )
        stand_in = apply(Input(value.name, value.shape, carrier(value.dtype)), name=value.name)
        self.stand_ins[stand_in] = value.array.astype(INT64) if value.dtype == UINT32 else value.array
        return stand_in

    def get(self, position: int, default: Any = None) -> Any:
        return self[position] if self.has(position) else default

    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.values))]

    def array(self, position: int) -> Array:
        """The value of an input that the converter has listed in `by_value`."""
        return self.value(position).on_host()

    def scalar(self, position: int, default: Any = None) -> Any:
        if not self.has(position):
            return default
        if (array := self.array(position)).size != 1:
            raise GraphError(f"{self.value(position).name!r} must be one number, but has shape {array.shape}")
        return array.item()

    def size(self, position: int, default: Any = None) -> Any:
        """As `scalar`, but a whole number may be symbolic."""
        if self.has(position) and (sizes := self.value(position).sizes) is not None and sizes.size == 1:
            number, dtype = sizes.item(), self.value(position).dtype
            if isinstance(number, Size) and (dtype.kind in "iu" or rounded(number, "floor", dtype) is not None):
                return number
        return self.scalar(position, default)

    def integers(self, position: int, default: Sequence[int] | None = None) -> Any:
        """An input that is a list of integers, or else the attribute that held them in earlier opsets.

        They may be symbolic sizes.
        """
        if not self.has(position):
            return default
        if (sizes := self.value(position).sizes) is not None and self.value(position).dtype.kind in "iu":
            return sizes.ravel().tolist()
        if (array := self.array(position)).dtype.kind not in "iu":
            raise GraphError(f"{self.value(position).name!r} must hold integers, but is {array.dtype}")
        return array.ravel().tolist()

    def quantized_operands(self, output_axis: int) -> tuple[Quantized, Quantized] | None:
        """The bytes behind the two operands of a product, if their scales can be taken out of its sums."""
        x, w = self.value(0).quantized, self.value(1).quantized
        if not (x and w and x.axis is None and w.axis in (None, output_axis)) or self.on_host:
            return None
        self.graph.requantizes = True
        return x, w


Result = Tensor | Array | OnnxValue | Typed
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
    #: It is a step on the host, between the stages of a run.
    on_host: bool = False
    #: It is such a step for the sake of float64.
    in_float64: bool = False
    #: It only rearranges a sequence, and is such a step if the host holds that.
    shuffles: bool = False
    random: bool = False

    def read(self, inputs: Sequence[str]) -> list[str]:
        return [name for position, name in enumerate(inputs) if name and position not in self.unread]


CONVERTERS: dict[str, Converter] = {}


def converts(
    *op_types: str,
    by_value: tuple[int, ...] = (),
    lacks: Callable[[NodeInfo], Iterable[str]] = lambda _: (),
    unread: tuple[int, ...] = (),
    shared: Iterable[str] = (),
    **traits: bool,
) -> Callable[[_Function], _Function]:
    """Registers a converter. Its keyword-only parameters, and `shared` ones for its `**`, are its attributes."""

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        names = frozenset((*shared, *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)))
        CONVERTERS.update(dict.fromkeys(op_types, Converter(function, names, by_value, lacks, unread, **traits)))
        return function

    return register


def one_of(**choices: Sequence[Any]) -> Callable[[NodeInfo], Iterable[str]]:
    """Refuses all other values of these attributes."""
    return lambda info: [
        f"{name}={value!r}" for name, value in info.attributes.items() if name in choices and value not in choices[name]
    ]


def _offered(domain: str, op_type: str) -> Callable[..., Any] | None:
    from tileweld.plugin import registry

    offered = registry.installed().converters
    return offered.get((domain, op_type)) or offered.get((domain or "ai.onnx", op_type))


def plugin_converter(domain: str, op_type: str) -> Converter | None:
    return Converter(functools.partial(_by_plugin, domain, op_type)) if _offered(domain, op_type) else None


def _by_plugin(domain: str, op_type: str, node: Node, /, **attributes: Any) -> Sequence[Tensor]:
    from tileweld.plugin import OnnxNode

    if (function := _offered(domain, op_type)) is None:
        raise ModelError(f"{node.info.label}: the model was loaded with a plugin for it. Install that plugin here too")
    # A plugin's arithmetic isn't known to work on arrays of other types.
    inputs = tuple(None if value is None else node.graph.tensor_of(value) for value in node.values)
    known = tuple(None if value is None or value.is_input else value.array for value in node.values)
    try:
        made = function(OnnxNode(op_type, node.info.name, node.opset, attributes, inputs, node.graph, known))
    except TileweldError:
        raise
    except Exception as error:
        raise ModelError(f"{node.info.label}: its plugin failed with {error!r}. Tell the plugin's author") from error
    results = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(x, Tensor) and x.origin.scope is node.graph._scope for x in results):
        raise ModelError(f"{node.info.label}: its plugin gave {made!r}, but must give tensors of node.graph")
    return results
