"""Random numbers in a graph for the device."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import default_partition
from torch.utils.checkpoint import CheckpointPolicy

from tileweld.frontends.torch.decompositions import decompositions

_DROPOUT = torch.ops.aten.native_dropout.default


def device_decompositions() -> dict[Any, Any]:
    """Only a program that has registered the device gets here."""
    from tileweld.torch.randomness import dropout
    from tileweld.torch.storage import is_ours

    def either(x: Tensor, *options: Any) -> Any:
        return (dropout if is_ours(x) else decompositions()[_DROPOUT])(x, *options)

    return decompositions() | {_DROPOUT: either}


def saving_draws(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Divides a graph into the two passes. Activation checkpointing could repeat a draw only on PyTorch's own devices.

    So draws are saved, and for dropout that is only a key.
    """
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *args, **kwargs)
