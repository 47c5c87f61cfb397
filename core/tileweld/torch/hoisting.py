"""Takes arithmetic on small weights alone out of a compiled graph, and repeats it only when one of those changes.

A batch norm's factors are the usual case. Inside a convolution's kernel, each invocation would work them out again.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from tileweld.frontends.torch.reader import base_of, value_of
from tileweld.torch import storage
from tileweld.torch.copies import is_whole
from tileweld.torch.opaque import opaque
from tileweld.torch.storage import Value, is_ours

aten = torch.ops.aten
#: In elements. A larger result would be a second copy of a weight.
_SMALL = 1 << 16


def _batch_norm(x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, epsilon: float) -> Any:
    if not is_ours(x) or torch.float64 in (x.dtype, mean.dtype):
        return NotImplemented
    factor, shape = torch.rsqrt(variance.float() + epsilon), (-1, *[1] * (x.ndim - 2))
    factor = factor if scale is None else factor * scale.float()
    shift = -mean * factor if bias is None else bias - mean * factor
    y = x.float() * factor.view(shape) + shift.view(shape)
    return y.to(x.dtype), factor.new_empty(0), factor.new_empty(0)


DECOMPOSITIONS = {aten._native_batch_norm_legit_no_training.default: _batch_norm}


def _is_small(node: fx.Node) -> bool:
    x = node.meta.get("val")
    return is_ours(x) and not has_free_symbols(x) and 0 < x.numel() <= _SMALL


def _hoisted(module: fx.GraphModule, weights: Collection[int]) -> tuple[fx.GraphModule, list[int]] | None:
    """A graph of that arithmetic, and the positions of its inputs. Its results become the module's last inputs."""
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    steady = {inputs[at]: None for at in sorted(weights) if _is_small(inputs[at])}
    results = {*map(base_of, graph.output_node().all_input_nodes)}
    for node in graph.nodes:
        is_pure = node.op == "call_function" and not node.is_impure()
        reads_weights = node.all_input_nodes and steady.keys() >= {*node.all_input_nodes}
        if is_pure and reads_weights and _is_small(node) and base_of(node) not in results:
            steady[node] = None
    made = [node for node in steady if node is base_of(node) and node.op != "placeholder"]
    if not (wanted := [node for node in made if any(_is_read_outside(each, steady) for each in node.users)]):
        return None
    own, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in steady:
        copies[node] = own.node_copy(node, copies.__getitem__)
    own.output([copies[node] for node in wanted])
    own.eliminate_dead_code()
    read = [at for at, node in enumerate(inputs) if node in copies and copies[node].users]
    for node in own.find_nodes(op="placeholder"):
        if not node.users:
            own.erase_node(node)
    for node in reversed(wanted):
        with graph.inserting_after(inputs[-1]):
            node.replace_all_uses_with(given := graph.placeholder(f"{node.name}_hoisted"))
        given.meta["val"] = value_of(node)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, own), read


def _is_read_outside(user: fx.Node, steady: Collection[fx.Node]) -> bool:
    """A view stays in the graph."""
    return user not in steady or (base_of(user) is not user and any(_is_read_outside(x, steady) for x in user.users))


class _WithHoisted:
    """Calls the graph with the hoisted results after its own arguments."""

    def __init__(self, rest: Callable[..., Any], hoisted: Callable[..., Any], reads: Sequence[int]) -> None:
        self._rest, self._hoisted, self._reads = rest, hoisted, reads
        #: The weights' values, the offsets of those that are only parts of one, and the results for all that.
        self._latest: tuple[list[ref[Value]], dict[int, int], Sequence[Tensor]] = [], {}, ()

    @opaque
    def __call__(self, *args: Any) -> Any:
        weights, (earlier, offsets, results) = [*map(args.__getitem__, self._reads)], self._latest
        values = [*map(ref, storage.values_of(weights))]
        if values != earlier or any(weights[at].storage_offset() != offset for at, offset in offsets.items()):
            results = self._hoisted(*weights)
            self._latest = values, {at: x.storage_offset() for at, x in enumerate(weights) if not is_whole(x)}, results
        return self._rest(*args, *results)


def joined(
    join: Callable[..., tuple[Any, bool]], module: fx.GraphModule, weights: Collection[int], written: Sequence[int]
) -> tuple[Callable[..., Any], bool]:
    """`join` makes a graph callable, and tells whether all of it converts."""
    count = len(module.graph.find_nodes(op="placeholder"))
    found = _hoisted(module, weights)
    added = range(count, len(module.graph.find_nodes(op="placeholder")))
    rest, converts = join(module, {*weights, *written, *added}, written)
    return rest if found is None else _WithHoisted(rest, join(found[0])[0], found[1]), converts
