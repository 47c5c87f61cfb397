"""Cuts an ATen graph into parts for the device, and leaves the nodes between them to PyTorch.

Each node goes to the earliest level that it can: the parts are the even ones. Arithmetic on sizes, and views of
what PyTorch holds, belong to no level, and are repeated wherever they are needed.
"""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from tileweld.dtypes import BOOL
from tileweld.frontends.onnx.network import TensorInfo
from tileweld.frontends.onnx.types import INT64
from tileweld.frontends.torch import reader
from tileweld.frontends.torch.float64 import float64_nodes
from tileweld.frontends.torch.reader import base_of, info_of, is_number, is_view, tensors_of, value_of
from tileweld.frontends.torch.steps import Ref, Step


@dataclass(frozen=True)
class Part:
    """It is called with its tensors, its integers, its other numbers and its weights, in that order."""

    tensors: list[TensorInfo]
    #: Each comes as the shape (max(n, 0), max(-n, 0), 0) of an empty array, and so becomes a Dim when it changes.
    #: One that is too large for a shape comes by value instead, with "large" after its name.
    integers: list[TensorInfo]
    numbers: list[TensorInfo]
    weights: list[TensorInfo]
    steps: list[Step]
    #: Each is in the order of its memory, with the name of its value.
    outputs: list[tuple[str, TensorInfo]]
    #: For each output, the permutation that gives it the strides that PyTorch expects, if it needs one.
    turns: list[list[int] | None]


def _is_pythons(node: fx.Node) -> bool:
    """An assertion, or arithmetic on sizes that no converter does."""
    name = str(node.target)
    return "_assert" in name or "sym_constrain" in name or ("sym_" in name and not tensors_of(node))


def _has_fixed_layout(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))


class Partition:
    def __init__(self, module: fx.GraphModule, weights: Collection[int], exact: bool) -> None:
        """`weights` has the positions of the inputs that seldom change. Unless `exact`, float64 is narrowed."""
        reader.prepare(module.graph, dense_inputs=False)
        self._float64, self._exact = float64_nodes(module.graph), exact
        self._module, self._nodes = module, list(module.graph.nodes)
        inputs = module.graph.find_nodes(op="placeholder")
        self._weights = {inputs[at] for at in weights} | {node for node in self._nodes if node.op == "get_attr"}
        #: What runs in PyTorch because Tileweld can't convert it.
        self.lacking: dict[str, None] = {}
        self._levels: dict[fx.Node, int] = {}
        self._floating: set[fx.Node] = set()
        self._tried: dict[str, str] = {}
        #: Results that share memory must go on doing so.
        self._shared = Counter(map(base_of, self._nodes[-1].all_input_nodes))
        latest = -1
        for node in self._nodes[:-1]:
            level = max((self._levels[each] for each in node.all_input_nodes), default=-1)
            if (place := self._place(node)) == "anywhere":
                self._floating.add(node)
            elif place == "device":
                level += level % 2
            elif node.is_impure() and node.op == "call_function":  # Random numbers are drawn in order.
                latest = level = max(latest, level | 1)
            else:
                level |= 1
            self._levels[node] = level

    def _place(self, node: fx.Node) -> str:
        if node.op != "call_function":
            return "host"
        if node.target is operator.getitem:
            source = reader.source_of(node)
            return "anywhere" if source in self._floating else "device" if self._on_device(source) else "host"
        lacks = reader.lacks(node, self._tried)
        if is_number(node) and not lacks:
            return "anywhere"
        if _is_pythons(node) or reader.strides_through_an_input(node):
            return "host"
        if node in self._float64:
            # PyTorch passes a Python float that changes as a float64 scalar. Arithmetic on those is no fallback.
            if not any(x.ndim for x in tensors_of(node, *node.all_input_nodes)):
                return "host"
            if self._exact and not lacks:
                lacks = f"{node.target} with float64"
        if is_view(node) and (not self._on_device(base := base_of(node)) or self._shared[base] > 1):
            # A view costs PyTorch nothing, and what reads it is judged by itself.
            return "host" if lacks else "anywhere"
        if lacks:
            self.lacking[lacks] = None
        return "host" if lacks else "device"

    def _on_device(self, node: fx.Node) -> bool:
        return node not in self._floating and self._levels[node] % 2 == 0

    def joined(self, runner: Callable[[Part], Callable[..., list[Any]]]) -> fx.GraphModule:
        """The graph with a call to a `runner` in place of each part."""
        wanted: set[fx.Node] = set()

        def want(nodes: Iterable[fx.Node]) -> None:
            for node in nodes:
                if node not in wanted:
                    wanted.add(node)
                    want(node.all_input_nodes if node in self._floating else ())

        hosts = [node for node in self._levels if node not in self._floating and not self._on_device(node)]
        want(each for node in (*hosts, self._nodes[-1]) for each in node.all_input_nodes)
        wanted.update(hosts)
        calls = {}
        for level in sorted({level for level in self._levels.values() if level % 2 == 0}, reverse=True):
            if made := [n for n, at in self._levels.items() if at == level and self._on_device(n) and n in wanted]:
                part, given = self._part(level, made)
                calls[level] = runner(part), given, made
                want(given)
        graph, new = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in sorted(self._levels, key=self._levels.__getitem__):
            if self._levels[node] in calls:
                run, given, made = calls.pop(self._levels[node])
                results = graph.call_function(run, tuple(new[each] for each in given))
                new |= {each: graph.call_function(operator.getitem, (results, at)) for at, each in enumerate(made)}
            if node in wanted and node not in new:
                new[node] = graph.node_copy(node, new.__getitem__)
        graph.node_copy(self._nodes[-1], new.__getitem__)
        return fx.GraphModule(self._module, graph)

    def _part(self, level: int, made: list[fx.Node]) -> tuple[Part, list[fx.Node]]:
        inside, given, sizes = set[fx.Node](), dict[fx.Node, None](), dict[fx.Node, None]()
        pending = list(made)
        while pending:
            if is_number(node := pending.pop()):
                sizes[node] = None
            elif node not in self._floating and self._levels[node] != level:
                given[node] = None
            elif node not in inside:
                inside.add(node)
                pending += node.all_input_nodes
        weights = [node for node in given if node in self._weights and _has_fixed_layout(value_of(node))]
        tensors = [node for node in given if node not in weights]
        axes = {str(n): (Ref(x.name), axis) for x in given for axis, n in enumerate(value_of(x).shape)}
        steps, integers, numbers, pending = list[Step](), [], [], list(sizes)
        while pending:
            if (node := pending.pop()) in inside:
                continue
            sources = node.all_input_nodes
            if isinstance(value_of(node), torch.SymInt) and str(value_of(node)) in axes:
                steps.append(Step(node.name, "sym_size.int", axes[str(value_of(node))], {}))
            elif node in self._floating and all(is_number(each) or each in inside or each in given for each in sources):
                inside.add(node)
                pending += filter(is_number, sources)
            elif info_of("", node).dtype != INT64:
                numbers += [node] * (node not in numbers)
            elif node not in integers:
                integers.append(node)
                steps.append(Step(node.name, "counted.python", (Ref(f"{node.name}#"), Ref(f"{node.name}#large")), {}))
        steps += [reader.step_of(node) for node in self._nodes if node in inside]
        outputs, turns = [], list[list[int] | None]()
        for node in made:
            name, order = node.name, reader.memory_order(value_of(node))
            turns.append([order.index(axis) for axis in range(len(order))] if order != sorted(order) else None)
            if turns[-1]:
                steps.append(Step(name := f"{name}.T", "permute.default", (Ref(node.name), order), {}))
            outputs.append((name, replace(info_of(name, node), shape=None)))
        infos = [[info_of(node.name, node) for node in nodes] for nodes in (tensors, numbers, weights)]
        counts = [TensorInfo(f"{node.name}#", BOOL, (node.name, None, 0)) for node in integers]
        return Part(infos[0], counts, infos[1], infos[2], steps, outputs, turns), [
            *tensors,
            *integers,
            *numbers,
            *weights,
        ]
