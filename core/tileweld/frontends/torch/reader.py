"""Turns the nodes of PyTorch's ATen graph into steps, and finds those that Tileweld can't convert."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from tileweld.dtypes import INT64, carrier
from tileweld.errors import TileweldError
from tileweld.frontends.common.source import TensorInfo
from tileweld.frontends.torch.arrays import type_of
from tileweld.frontends.torch.converters import CONVERTERS
from tileweld.frontends.torch.converters.elementwise import COMPARISONS
from tileweld.frontends.torch.steps import Ref, Step
from tileweld.graph.ops.call import acting_as, apply
from tileweld.graph.primitives import Input
from tileweld.graph.tensor import Origin, Scope

aten = torch.ops.aten
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
#: The type of the result says all that these do to its values.
_SETTLED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


def name_of(op: OpOverload) -> str:
    return op.__name__ if op.namespace == "aten" else op.__name__.replace(".default", f".{op.namespace}")


def arguments_of(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], plain: Callable[[Any, Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """As converters take them: all, with their defaults. `plain` gets each after its part of the schema."""
    positional, named = [], {}
    for at, formal in enumerate(op._schema.arguments):
        if formal.name not in _SETTLED:
            given = plain(formal, args[at] if at < len(args) else kwargs.get(formal.name, formal.default_value))
            named.update({formal.name: given}) if formal.kwarg_only else positional.append(given)
    return tuple(positional), named


def operator_of(node: fx.Node) -> str:
    """As `CONVERTERS` names it."""
    target: Any = node.target
    if isinstance(target, OpOverload):
        return name_of(target)
    is_pythons = getattr(target, "__module__", "") in ("_operator", "math", "builtins", "torch")
    return f"{target.__name__}.python" if is_pythons else str(target)


def value_of(node: fx.Node) -> Any:
    """What PyTorch has traced the node with: tensors that have no data, and symbols."""
    return node.meta.get("val")


def is_number(node: fx.Node) -> bool:
    return isinstance(value_of(node), _NUMBERS)


def example(size: Any) -> Any:
    """The value that a symbol was traced with, or None if data decides it. It adds no guard."""
    return size.node.hint if hasattr(size, "node") else size


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes, from the one with the longest stride. Those of one element, or that only repeat, stay in place."""

    def guess(size: Any) -> int:
        if (value := example(size)) is None:
            return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 2)))
        return value

    strides = [*map(guess, tensor.stride())]
    moving = [axis for axis, size in enumerate(tensor.shape) if guess(size) != 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(tensor.ndim)]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source_of(node))
    return isinstance(node.target, OpOverload) and node.target.is_view


def source_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory it shares."""
    return base_of(source_of(node)) if is_view(node) else node


def info_of(name: str, node: fx.Node) -> TensorInfo:
    if is_number(node):
        kinds: dict[type, Any] = {torch.SymInt: INT64, torch.SymFloat: float, torch.SymBool: bool}
        return TensorInfo(name, np.dtype(kinds.get(type(value_of(node)), type(value_of(node)))), ())
    tensor = value_of(node)
    dtype = type_of(tensor.dtype)
    assert dtype is not None
    return TensorInfo(name, dtype, tuple(n if isinstance(n, int) else str(n) for n in tensor.shape))


def strides_through_an_input(node: fx.Node) -> bool:
    """Such a node reads the input's storage. Dynamo guards neither the size of that, nor the input's offset in it."""
    return node.target is aten.as_strided.default and base_of(node).op == "placeholder"


def prepare(graph: fx.Graph, dense_inputs: bool) -> None:
    """Drops what tracing has checked, and has each `as_strided` read a whole storage, whose order is then known."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if strides_through_an_input(node) and not dense_inputs:
            continue
        base, offset = base_of(node), value_of(node).storage_offset()
        if (len(node.args) > 3 and node.args[3] is not None) or isinstance(offset, int):
            with graph.inserting_before(node), value_of(base).fake_mode:
                whole = graph.call_function(aten.permute.default, (base, order := memory_order(value_of(base))))
                whole.meta["val"] = value_of(base).permute(order)
            node.args = (whole, *node.args[1:3], offset if isinstance(offset, int) else node.args[3])


def step_of(node: fx.Node) -> Step:
    def plain(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [*map(plain, given)]
        return Ref(given.name) if isinstance(given, fx.Node) else given

    args, kwargs = node.args, node.kwargs
    if isinstance(node.target, OpOverload):
        args, kwargs = arguments_of(node.target, args, kwargs, lambda _, given: given)
    results = value_of(node) if isinstance(value_of(node), list | tuple) else [value_of(node)]
    dtypes = [type_of(x.dtype) if isinstance(x, torch.Tensor) else None for x in results]
    dtype, name = dtypes[0] if dtypes else None, operator_of(node)
    if results is value_of(node):
        used = {user.args[1] for user in node.users}
        dtypes = [each if at in used else None for at, each in enumerate(dtypes)]
    if name.partition(".")[0] in COMPARISONS and dtype is not None:
        dtype = type_of(torch.result_type(*map(_stand_in, args)))
    kwargs = {key: plain(given) for key, given in kwargs.items()}
    return Step(node.name, name, tuple(plain(args)), kwargs, tuple(dtypes), INT64 if dtype is None else dtype)


def _stand_in(operand: Any) -> Any:
    """Promotes as the operand does."""
    value = value_of(operand) if isinstance(operand, fx.Node) else operand
    return {torch.SymFloat: 0.5, torch.SymInt: 1, torch.SymBool: True}.get(type(value), value)


def tensors_of(*nodes: fx.Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves([*map(value_of, nodes)]) if isinstance(x, torch.Tensor)]


def unfit(tensor: torch.Tensor, home: str = "cpu") -> str:
    if tensor.device.type != home:
        return f"tensors on {tensor.device.type}"
    if tensor.layout != torch.strided:
        return "sparse tensors"
    return "" if type_of(tensor.dtype) is not None else str(tensor.dtype).removeprefix("torch.")


def lacks(node: fx.Node, tried: dict[str, str], home: str = "cpu") -> str:
    """What keeps a node from being converted, if anything. `tried` remembers the answers for nodes that are alike."""
    name = str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.name)
    if operator_of(node) not in CONVERTERS:
        return name
    if fault := next(filter(None, (unfit(x, home) for x in tensors_of(node, *node.all_input_nodes))), ""):
        return f"{name} with {fault}"
    if node.target is operator.getitem or not tensors_of(node):
        return ""
    if node.target is aten.as_strided.default and not _is_whole(value_of(source_of(node))):
        return f"{name} on part of a tensor"

    def described(value: Any) -> Any:
        return (value.dtype, [*map(example, value.shape)]) if isinstance(value, torch.Tensor) else example(value)

    given = fx.map_arg((node.args, node.kwargs), lambda each: described(value_of(each)))
    if (
        key := repr((name, given, [user.args[1:2] for user in node.users if user.target is operator.getitem]))
    ) not in tried:
        tried[key] = _trial(node)
    return tried[key] and f"{name} where {tried[key]}"


def _is_whole(tensor: torch.Tensor) -> bool:
    size = 1
    for extent, stride in zip(map(example, tensor.shape[::-1]), map(example, tensor.stride()[::-1]), strict=True):
        if extent is None or (extent != 1 and stride != size):
            return False
        size *= extent
    stored = example(tensor.untyped_storage().nbytes())
    return example(tensor.storage_offset()) == 0 and stored == size * tensor.element_size()


def _trial(node: fx.Node) -> str:
    """Converts the node alone, for the shapes that it was traced with. Gives what went wrong."""
    step, values = step_of(node), dict[str, Any]()
    try:
        with acting_as(Origin(step.kind, Scope()), "\0"):
            for each in node.all_input_nodes:
                if is_number(each):
                    values[each.name] = example(value_of(each))
                elif None not in (shape := tuple(map(example, value_of(each).shape))):
                    values[each.name] = apply(Input(each.name, shape, carrier(info_of("", each).dtype)), name=each.name)
                if values.get(each.name) is None:
                    return ""
            made = step.run(values)
    except TileweldError as error:
        return str(error).removeprefix("\0: ")
    for got, want, dtype in zip(
        made if isinstance(made, list) else [made], tensors_of(node), step.dtypes, strict=False
    ):
        if dtype is not None and got.shape != (shape := tuple(map(example, want.shape))):
            return f"the result has shape {shape}"
    return ""
