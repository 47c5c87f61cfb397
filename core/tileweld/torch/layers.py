"""Layers that PyTorch would spell out before the device sees them. With no gradient to track, they stay whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.nn import Parameter

from tileweld.frontends.torch.recurrences import TWINS
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph import tensor as graph
from tileweld.graph.ops.shapes import with_rank
from tileweld.torch import packing
from tileweld.torch.copies import computed
from tileweld.torch.dispatch import kernel_of
from tileweld.torch.fallback import tensors_in
from tileweld.torch.settings import lock

aten = torch.ops.aten
KERNELS: dict[OpOverload, Callable[..., Any]] = {}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SPECIAL = "Python Functionalize Conjugate Negative ZeroTensor FuncTorchDynamicLayerBackMode Sparse SparseCsr"


@functools.cache
def _are_plain(keys: int) -> bool:
    """No tracer, transform or lazy sign comes after autograd."""
    return not any(DispatchKeySet.from_raw_repr(keys).has(getattr(DispatchKey, name)) for name in _SPECIAL.split())


def _whole(op: OpOverload, traces: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function may return NotImplemented. With `traces`, `torch.compile` can follow all that it calls."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            tracks = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))
            is_whole = not tracks and forward_ad._current_level < 0 and (traces or _are_plain(keys.raw_repr()))
            result = function(*args, **kwargs) if is_whole and args[0].dtype in _FLOATS else NotImplemented
            return op.decompose(*args, **kwargs) if result is NotImplemented else result

        KERNELS[op] = kernel
        return function

    return register


def _ready(weights: Tensor) -> None:
    if type(weights) is Parameter and not weights.is_cpu:
        with lock:
            computed(weights)


@converts("linear")
def _dense(step: Step, x: graph.Tensor, weights: graph.Tensor, bias: graph.Tensor | None) -> graph.Tensor:
    y = ops.reshape(with_rank(x, 2) @ ops.permute(weights, (1, 0)), (*x.shape[:-1], weights.shape[0]))
    return y if bias is None else step.wide(y) + step.wide(bias)


_linear_kernel = kernel_of(aten.linear.default)


@_whole(aten.linear.default)
def _linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Any:
    if (
        weights.ndim != 2
        or weights.dtype != x.dtype
        or (bias is not None and (bias.ndim != 1 or bias.dtype != x.dtype))
    ):
        return NotImplemented
    _ready(weights)
    return _linear_kernel(x, weights, bias)


@_whole(aten.conv2d.default)
def _conv2d(x: Tensor, weights: Tensor, *others: Any) -> Any:
    _ready(weights)
    packing.pack_filters(weights)
    return NotImplemented


@_whole(aten.batch_norm.default)
def _batch_norm(x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, *others: Any) -> Any:
    if training or mean is None or variance is None or x.ndim < 2:
        return NotImplemented
    if any(each.shape != x.shape[1:2] for each in tensors_in([scale, bias, mean, variance])):
        return NotImplemented
    return _normalized(x, scale, bias, mean, variance, *others[:2])[0]


_normalized = kernel_of(aten._native_batch_norm_legit_no_training.default)


@_whole(aten.scaled_dot_product_attention.default, traces=True)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """What the fused operator doesn't take is spelled out, and fusion finds it again."""
    if dropout_p or not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype) or k.shape != v.shape:
        return NotImplemented
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or not (q.numel() and k.numel()):
        return NotImplemented
    if q.shape[1] % k.shape[1] if enable_gqa else q.shape[1] != k.shape[1]:
        return NotImplemented
    if attn_mask is not None and (is_causal or attn_mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return NotImplemented
    fused = aten._scaled_dot_product_flash_attention_for_cpu.default
    return fused(q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _recurrent(twin: Any, x: Tensor, *args: Any) -> Any:
    dropout, is_training = args[4:6]
    return twin(x, *args) if x.ndim == 3 and not (dropout and is_training) else NotImplemented


for _op, _twin in TWINS.items():
    _whole(_op, traces=True)(functools.partial(_recurrent, _twin))
