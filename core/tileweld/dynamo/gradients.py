"""On CPU tensors, a compiled call needs no `torch.no_grad()`, and computes no backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tileweld.errors import TileweldError


def takes_a_derivative(module: fx.GraphModule) -> bool:
    """Whether it takes a derivative itself, as `torch.func.grad` does. The gradient mode then matters."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    names = {getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.nodes}
    return not names.isdisjoint(("_grad_increment_nesting", "_autograd_grad", "grad", "backward"))


def detach_results(graph: fx.Graph, tracked: Sequence[int]) -> None:
    output = graph.output_node()
    with graph.inserting_before(output):
        results = (graph.call_method("detach", (x,)) if at in tracked else x for at, x in enumerate(output.args[0]))
        output.args = (tuple(results),)


def with_gradients(
    run: Callable[..., Any], sources: list[int], inner: list[int], tracked: list[int], is_enabled: bool, *args: Any
) -> Any:
    """Each result that would have a gradient in PyTorch gets one that raises. So does an input that was overwritten."""
    versions = [args[at]._version for at in inner]
    with torch.no_grad():
        results = list(run(*args))
    dirty = [args[at] for at, version in zip(inner, versions, strict=True) if args[at]._version != version]
    if tracked or dirty:
        with torch.enable_grad():
            marked = _NoBackward.apply([results[at] for at in tracked], dirty, *[args[at] for at in sources])
        for at, x in zip(tracked, marked, strict=False):
            results[at] = x
    torch.set_grad_enabled(is_enabled)
    return results


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], dirty: list[torch.Tensor], *sources: torch.Tensor) -> Any:
        context.mark_dirty(*dirty)
        return (*(x.detach() for x in results), *dirty)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise TileweldError(
            'On CPU tensors, the "tileweld" backend of torch.compile computes no gradients. '
            'To train, import tileweld.torch and move the model to the device "tileweld"'
        )
