"""Keeps nn.LSTM, nn.GRU and nn.RNN whole while PyTorch traces them.

PyTorch finds their results' shapes by spelling out every step. That is slow, and fixes the number of steps. So each
gets a twin in the namespace "tileweld", which computes the same, and has a rule for its shapes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import config

from tileweld.errors import TileweldError

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARY = torch.library.Library("tileweld", "FRAGMENT")


def _shapes(x: Tensor, initial: Any, *others: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = others
    states = [initial] if isinstance(initial, Tensor) else initial
    steps, rows = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    y = x.new_empty(steps, rows, (1 + bidirectional) * states[0].shape[2])
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(state.shape) for state in states)


def _no_gradient(*_: Any) -> None:
    raise TileweldError("Within tw.dynamic_steps(), a recurrent layer has no derivative. Take it outside")


def _twin(name: str) -> Callable[..., Any]:
    original = getattr(torch.ops.aten, name).input
    _, bracket, signature = str(original._schema).partition("(")
    _LIBRARY.define(name + bracket + signature)
    _LIBRARY.impl(name, original, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tileweld::{name}", _shapes, lib=_LIBRARY)
    torch.library.register_autograd(f"tileweld::{name}", _no_gradient, lib=_LIBRARY)
    return getattr(torch.ops.tileweld, name).default


#: By ATen's operator.
TWINS = {getattr(torch.ops.aten, name).input: _twin(name) for name in _NAMES}


def keep_whole(graph: fx.Graph) -> None:
    """For Dynamo's graph. A packed sequence is another overload, and autocast changes the result's type."""
    for name in _NAMES:
        for node in graph.find_nodes(op="call_function", target=getattr(torch, name)):
            if len(node.args) != 9:
                continue
            x, (y, *_) = node.args[0].meta["example_value"], node.meta["example_value"]
            if x.ndim == 3 and y.dtype == x.dtype:
                node.replace_all_uses_with(_call_before(node, TWINS[getattr(torch.ops.aten, name).input]))
                graph.erase_node(node)


def _call_before(node: fx.Node, target: Callable[..., Any]) -> fx.Node:
    with node.graph.inserting_before(node):
        call = node.graph.call_function(target, node.args)
    call.meta = node.meta
    return call


@contextmanager
def dynamic_steps() -> Iterator[None]:
    """Has PyTorch trace ATen's operators as their twins, and lets Dynamo trace the modules."""
    saved = {op: op.py_kernels[_COMPOSITE] for op in TWINS}
    try:
        for op, twin in TWINS.items():
            op.py_kernels[_COMPOSITE] = twin
            op._dispatch_cache.clear()
        with config.patch(allow_rnn=True):
            yield
    finally:
        for op, kernel in saved.items():
            op.py_kernels[_COMPOSITE] = kernel
            op._dispatch_cache.clear()
