"""Finds the nodes of an ATen graph that need float64."""

from typing import Any

import torch
from torch import fx

from tileweld.frontends.common.float64 import Float64Use, Kind, fits_float32, needing_float64
from tileweld.frontends.torch import reader
from tileweld.frontends.torch.reader import is_number, is_view, tensors_of, value_of

_CASTS = ("_to_copy", "convert_element_type")
_LOSSLESS = (*_CASTS, "abs", "cat", "clone", "maximum", "minimum", "neg")
_BASIC = ("add", "sub", "mul", "div", "sqrt")
_WITHIN_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.int8, torch.uint8, torch.bool)


def float64_nodes(graph: fx.Graph) -> set[fx.Node]:
    """A float64 scalar that PyTorch would narrow for an operator first gets a cast of its own, and needs only that."""
    for node in graph.nodes:
        if _is_pointwise(node) and _has_float64(*node.all_input_nodes):
            _narrow_scalars(node)
    uses = {
        node: _use(node)
        for node in graph.nodes
        if node.op == "call_function" and not _measures(node) and _has_float64(node, *node.all_input_nodes)
    }
    return needing_float64(uses, graph.output_node().all_input_nodes)


def _has_float64(*nodes: fx.Node) -> bool:
    return any(x.dtype == torch.float64 for x in tensors_of(*nodes))


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is torch.ops.aten.floor_divide.default


def _measures(node: fx.Node) -> bool:
    return reader.operator_of(node).startswith("sym_")


def _narrow_scalars(node: fx.Node) -> None:
    if reader.step_of(node).dtype.name not in ("float32", "float16", "bfloat16"):
        return
    for source in filter(_has_float64, node.all_input_nodes):
        with node.graph.inserting_before(node), value_of(source).fake_mode:
            cast = node.graph.call_function(torch.ops.aten._to_copy.default, (source,), {"dtype": torch.float32})
            cast.meta["val"] = value_of(source).to(torch.float32)
        node.replace_input_with(source, cast)


def _use(node: fx.Node) -> Float64Use:
    kind = _kind(node)
    reads: list[Any] = [x for x in node.all_input_nodes if any(y.dtype not in _WITHIN_FLOAT32 for y in tensors_of(x))]
    if kind == "basic":
        reads += [x for x in node.args if (is_number(x) if isinstance(x, fx.Node) else not fits_float32(x))]
    return Float64Use(kind, reads, [node])


def _kind(node: fx.Node) -> Kind:
    name = reader.operator_of(node).partition(".")[0]
    if name in _CASTS and value_of(node).dtype == torch.float32:
        return "narrowing"
    if name in _LOSSLESS or is_view(node):
        return "lossless"
    return "basic" if name in _BASIC and not node.kwargs and len(node.args) <= 2 else "other"
