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
from tileweld.frontends.torch.steps import CONVERTERS, Step
from tileweld.graph import ops
from tileweld.graph import tensor as graph
from tileweld.graph.ops.shapes import with_rank
from tileweld.torch import attention, packing
from tileweld.torch.dispatch import COMPOSITIONS, kernel_of
from tileweld.torch.record import record
from tileweld.torch.settings import lock
from tileweld.torch.storage import cell_of

aten = torch.ops.aten
KERNELS: dict[OpOverload, Callable[..., Any]] = {}
WITH_GRADIENT: set[OpOverload] = set()
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SPECIAL = "Python Functionalize Conjugate Negative ZeroTensor FuncTorchDynamicLayerBackMode Sparse SparseCsr"


@functools.cache
def _are_plain(keys: int) -> bool:
    """No tracer, transform or lazy sign comes after autograd."""
    return not any(DispatchKeySet.from_raw_repr(keys).has(getattr(DispatchKey, name)) for name in _SPECIAL.split())


def _tracks(*args: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def _whole(
    op: OpOverload, traces: bool = False, trains: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function may return NotImplemented.

    With `traces`, `torch.compile` can follow all that it calls. With `trains`, it has a gradient.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            tracks = not trains and _tracks(*args)
            is_whole = not tracks and forward_ad._current_level < 0 and (traces or _are_plain(keys.raw_repr()))
            result = function(*args, **kwargs) if is_whole and args[0].dtype in _FLOATS else NotImplemented
            if result is not NotImplemented:
                return result
            if _are_plain(keys.raw_repr()):  # `decompose` prefers Python's, whose LSTM has wrong shapes in 2.10.
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return op.decompose(*args, **kwargs)

        KERNELS[op] = kernel
        if trains:
            WITH_GRADIENT.add(op)
        return function

    return register


def _recorded_whole(op: OpOverload) -> Callable[[Callable[..., graph.Tensor]], Callable[..., Any]]:
    """Takes its converter, and gives its kernel. What the converter refuses is spelled out after all."""

    def register(converter: Callable[..., graph.Tensor]) -> Callable[..., Any]:
        CONVERTERS[op.__name__], COMPOSITIONS[op] = converter, op.decompose
        return kernel_of(op)

    return register


@_recorded_whole(aten.linear.default)
def _dense(step: Step, x: graph.Tensor, weights: graph.Tensor, bias: graph.Tensor | None) -> graph.Tensor:
    y = ops.reshape(with_rank(x, 2) @ ops.permute(weights, (1, 0)), (*x.shape[:-1], weights.shape[0]))
    return y if bias is None else step.wide(y) + step.wide(bias)


@_recorded_whole(aten.conv2d.default)
def _convolved(step: Step, x: graph.Tensor, filters: graph.Tensor, bias: Any, *options: Any) -> graph.Tensor:
    *window, groups = options
    y = CONVERTERS["convolution.default"](step, with_rank(x, 4), filters, bias, *window, False, [0], groups)
    return ops.reshape(y, y.shape[-x.ndim :])


@_recorded_whole(aten.batch_norm.default)
def _normalized(step: Step, x: graph.Tensor, *others: Any) -> graph.Tensor:
    *parameters, _, momentum, epsilon, _ = others
    return CONVERTERS["_native_batch_norm_legit_no_training.default"](step, x, *parameters, momentum, epsilon)[0]


@_recorded_whole(aten.layer_norm.default)
def _layer_norm(step: Step, x: graph.Tensor, *others: Any) -> graph.Tensor:
    return CONVERTERS["native_layer_norm.default"](step, x, *others[:4])[0]


_whole(aten.layer_norm.default)(_layer_norm)


def _is_yet_to_come(weights: Tensor) -> bool:
    return type(weights) is Parameter and not weights.is_cpu and cell_of(weights).value.data is None


@_whole(aten.linear.default)
def _linear(x: Tensor, weights: Tensor, *bias: Tensor | None) -> Any:
    if _is_yet_to_come(weights):
        with lock:
            record.flush()
    return _dense(x, weights, *bias)


@_whole(aten.conv2d.default)
def _conv2d(x: Tensor, filters: Tensor, *others: Any) -> Any:
    if _is_yet_to_come(filters):
        with lock:
            record.flush()
    packing.pack_filters(filters)
    return _convolved(x, filters, *others)


@_whole(aten.batch_norm.default)
def _batch_norm(x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, *others: Any) -> Any:
    if training or mean is None or variance is None:
        return NotImplemented
    return _normalized(x, scale, bias, mean, variance, training, *others)


@_whole(aten.scaled_dot_product_attention.default, traces=True, trains=True)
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
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype) or k.shape != v.shape:
        return NotImplemented
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or not (q.numel() and k.numel()):
        return NotImplemented
    if q.shape[1] % k.shape[1] if enable_gqa else q.shape[1] != k.shape[1]:
        return NotImplemented
    if attn_mask is not None and (is_causal or attn_mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return NotImplemented
    if dropout_p or _tracks(q, k, v, attn_mask):
        wants_math = not torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()
        if wants_math or torch._C._are_functorch_transforms_active() or not 0 <= dropout_p < 1:
            return NotImplemented
        return attention.for_training(q, k, v, attn_mask, dropout_p, is_causal, scale)
    fused = aten._scaled_dot_product_flash_attention_for_cpu.default
    return fused(q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _recurrent(twin: Any, x: Tensor, *args: Any) -> Any:
    dropout, is_training = args[4:6]
    return twin(x, *args) if x.ndim == 3 and not (dropout and is_training) else NotImplemented


for _op, _twin in TWINS.items():
    _whole(_op, traces=True)(functools.partial(_recurrent, _twin))
