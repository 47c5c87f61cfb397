"""Random numbers in a graph of `torch.compile`'s."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

from tileweld.frontends.torch.decompositions import decompositions
from tileweld.frontends.torch.reader import tensors_of
from tileweld.torch.randomness import default_generator, dropout
from tileweld.torch.storage import is_ours

_DROPOUT = torch.ops.aten.native_dropout.default


def _dropout(x: Tensor, *options: Any) -> Any:
    return (dropout if is_ours(x) else decompositions()[_DROPOUT])(x, *options)


DECOMPOSED = {_DROPOUT: _dropout}


def _saving_the_state(op: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return default_generator.get_state(), op(*args, **kwargs)


def _with_the_state(state: Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    current = default_generator.get_state()
    default_generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        default_generator.set_state(current)


def repeat_on_the_device(graph: fx.Graph) -> None:
    """Activation checkpointing repeats a draw with two operators, which know only PyTorch's own devices."""
    for original, function in ((run_and_save_rng_state, _saving_the_state), (run_with_rng_state, _with_the_state)):
        for node in graph.find_nodes(op="call_function", target=original):
            if any(map(is_ours, tensors_of(node))):
                node.target = function
