"""How a graph for the device is decomposed, and divided into its two passes."""

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import default_partition
from torch.utils.checkpoint import CheckpointPolicy

from tileweld.frontends.torch.decompositions import decompositions

#: The device spells these out itself. Left whole, each would divide the graph.
_COMPOSED = (torch.ops.aten.native_dropout.default, torch.ops.aten.convolution_backward.default)


def device_decompositions() -> dict[Any, Any]:
    """Only a program that has registered the device gets here."""
    from tileweld.torch.dispatch import COMPOSITIONS
    from tileweld.torch.storage import is_ours

    def spelled(op: Any, x: Tensor, *others: Any) -> Any:
        return COMPOSITIONS[op](x, *others) if is_ours(x) else NotImplemented

    return decompositions() | {op: functools.partial(spelled, op) for op in _COMPOSED}


def saving_draws(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Divides a graph into the two passes. Activation checkpointing could repeat a draw only on PyTorch's own devices.

    So draws are saved, and for dropout that is only a key.
    """
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *args, **kwargs)
