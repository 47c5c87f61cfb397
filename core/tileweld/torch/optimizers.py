"""The fused optimizers.

A parameter's whole update is one recorded operator. Its hyperparameters are a tensor, so that no change compiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph import tensor as graph
from tileweld.graph.ops.elementwise import wide
from tileweld.torch import copies
from tileweld.torch.dispatch import describe, kernel_of
from tileweld.torch.fallback import on_cpu, tensors_in
from tileweld.torch.recipes import Recipe, Result, on_meta, recipe_of
from tileweld.torch.record import record
from tileweld.torch.storage import Value, cell_of, is_ours, kernels_lack

aten = torch.ops.aten
KERNELS: dict[OpOverload, Callable[..., Any]] = {}
_library = torch.library.Library("tileweld", "FRAGMENT")
#: By what all parameters share, and then by what each has of its own.
_recipes: dict[Any, dict[Any, Recipe]] = {}
_MOST_KINDS = 64
Update = Callable[..., list[graph.Tensor]]


class _Shared(NamedTuple):
    """The arguments that all parameters have alike."""

    rate: Tensor
    numbers: Tensor
    scale: Tensor | None
    found_inf: Tensor | None
    maximize: bool


def _update(name: str, options: str) -> Callable[[Update], OpOverload]:
    """Defines an operator from `tensors`, which are a parameter, its gradient and its state, to their new values.

    The function gets those in float32, with the gradient unscaled. It gives the parameter and the state.
    """

    def define(function: Update) -> OpOverload:
        shared = "Tensor[] tensors, Tensor rate, Tensor numbers, Tensor? scale, Tensor? found_inf, bool maximize"
        _library.define(f"{name}({shared}, {options}) -> Tensor[]")
        _library.impl(name, lambda tensors, *_: [*map(torch.empty_like, tensors)], "Meta")

        @converts(f"{name}.tileweld")
        def convert(step: Step, tensors: Any, rate: Any, numbers: Any, *others: Any) -> list[graph.Tensor]:
            scale, found_inf, maximize, *own = others
            parameter, grad, *state = old = [*map(wide, tensors)]
            grad = grad if scale is None else grad / _scalar(scale)
            numbers = [numbers[at] for at in range(numbers.shape[0])]
            parameter, *state = function(parameter, -grad if maximize else grad, state, _scalar(rate), numbers, *own)
            new = [parameter, grad, *state]
            if found_inf is None:
                return new
            return [ops.where(ops.equal(_scalar(found_inf), 1), *pair) for pair in zip(old, new, strict=True)]

        return getattr(torch.ops.tileweld, name).default

    return define


def _scalar(x: graph.Tensor) -> graph.Tensor:
    return ops.reshape(wide(x), ())


@_update("adam", "Tensor count, bool decays, bool decoupled")
def _adam(parameter: Any, grad: Any, state: Any, rate: Any, numbers: Any, *options: Any) -> list[graph.Tensor]:
    """With a third tensor of state, it is AMSGrad."""
    (mean, square, *peak), (count, decays, decoupled) = state, options
    mean_share, square_share, log_beta1, log_beta2, decay, epsilon = numbers
    if decays and decoupled:
        parameter = parameter - rate * decay * parameter
    elif decays:
        grad = grad + decay * parameter
    mean = mean + mean_share * (grad - mean)
    square = (1 - square_share) * square + square_share * grad * grad
    peak = [ops.maximum(each, square) for each in peak]
    # 1 - beta ** count would lose most of its digits in float32.
    mean_bias, square_bias = (-ops.expm1(_scalar(count) * each) for each in (log_beta1, log_beta2))
    deviation = ops.sqrt(peak[0] if peak else square) / ops.sqrt(square_bias) + epsilon
    return [parameter - rate / mean_bias * mean / deviation, mean, square, *peak]


@_update("sgd", "bool decays, bool nesterov, bool is_first")
def _sgd(parameter: Any, grad: Any, state: Any, rate: Any, numbers: Any, *options: Any) -> list[graph.Tensor]:
    (decay, momentum, share), (decays, nesterov, is_first) = numbers, options
    grad = grad + decay * parameter if decays else grad
    if not state:
        return [parameter - rate * grad]
    velocity = grad if is_first else momentum * state[0] + share * grad
    return [parameter - rate * (grad + momentum * velocity if nesterov else velocity), velocity]


def _fused_adam(parameters: Any, grads: Any, means: Any, squares: Any, peaks: Any, counts: Any, **given: Any) -> None:
    betas, decay = (given["beta1"], given["beta2"]), given["weight_decay"]
    logarithms = [math.log(beta) if beta else -math.inf for beta in betas]
    shared = _shared(given, [1 - betas[0], 1 - betas[1], *logarithms, decay, given["eps"]])
    lists = parameters, grads, means, squares, *[peaks] * given["amsgrad"]
    _update_each(_adam, lists, shared, [counts], (bool(decay), given["decoupled"]))


def _fused_sgd(parameters: Any, grads: Any, velocities: Any, **given: Any) -> None:
    shared = _shared(given, [decay := given["weight_decay"], given["momentum"], 1 - given["dampening"]])
    lists = parameters, grads, *[velocities] * bool(velocities)
    _update_each(_sgd, lists, shared, [], (bool(decay), given["nesterov"], given["is_first_step"]))


def _shared(given: dict[str, Any], numbers: Sequence[float]) -> _Shared:
    def here(x: Any) -> Tensor:
        is_here = isinstance(x, Tensor) and not x.is_cpu
        return x.float() if is_here else copies.sent_along(torch.as_tensor(x, dtype=torch.float32, device="cpu"))

    return _Shared(here(given["lr"]), here(numbers), given.get("grad_scale"), given.get("found_inf"), given["maximize"])


def _update_each(op: OpOverload, lists: Sequence[Any], shared: _Shared, counts: Sequence[Any], options: Any) -> None:
    """A model has hundreds of parameters. So each update is recorded from here, with no tensors for results."""
    common: list[Any] = [op, len(lists)]
    common_values: list[Value] = []
    describe((*shared, *options), common, common_values)
    if len(_recipes) > _MOST_KINDS:
        _recipes.clear()
    recipes, count = _recipes.setdefault(tuple(common), {}), len(lists)
    # The gradient changes only if it was scaled.
    written = [at for at in range(count) if at != 1 or shared.scale is not None]
    for row in zip(*lists, *counts, strict=True):
        key: list[Any] = []
        values: list[Value] = []
        describe(row, key, values)
        if (recipe := recipes.get(whole := tuple(key))) is None:
            args = row[:count], *shared, *row[count:], *options
            if (recipe := _recipe_in_place(op, args)) is None:
                made = kernel_of(op)(*args)
                for at in written:
                    copies.copy_(row[at], made[at])
                continue
            recipes[whole] = recipe
        results = [Value(result.layout) for result in recipe.results]
        record.add(recipe, values[:count] + common_values + values[count:], results)
        for at in written:
            cell_of(row[at]).value = results[at]


def _recipe_in_place(op: OpOverload, args: Sequence[Any]) -> Recipe | None:
    """None unless all tensors are plain ones on the device, and each result is its target's whole new value."""
    for x in tensors_in(args):
        if not (is_ours(x) and x.numel()) or kernels_lack(x.dtype) or cell_of(x).value.layout.dtype != x.dtype:
            return None
    recipe = recipe_of(op, args, {}, on_meta(op, args, {}))
    pairs = zip(args[0], recipe.results, strict=True)
    return recipe if all(copies.is_whole(x) and result[1:] == Result.like(x)[1:] for x, result in pairs) else None


def _register(packet: Any, function: Callable[..., None], **options: Any) -> None:
    def kernel_for(op: OpOverload) -> Callable[..., None]:
        def kernel(*lists: Any, **given: Any) -> None:
            if any(kernels_lack(x.dtype) for x in lists[0]):
                on_cpu(op, lists, given, None)
            else:
                function(*lists, **given, **options)

        return kernel

    KERNELS.update({op: kernel_for(op) for op in (packet.default, packet.tensor_lr)})


_register(aten._fused_adam_, _fused_adam, decoupled=False)
_register(aten._fused_adamw_, _fused_adam, decoupled=True)
_register(aten._fused_sgd_, _fused_sgd)


def _scale_each_(tensors: Sequence[Tensor], factor: Any) -> None:
    """PyTorch's own loop goes by way of `out=`, which takes several times as long."""
    for x in tensors:
        x.mul_(factor)


KERNELS[aten._foreach_mul_.Scalar] = _scale_each_
