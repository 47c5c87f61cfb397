"""`torch.autocast("tileweld")` casts the operators that CUDA's does, and to the same types."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from tileweld.torch.fallback import tensors_in
from tileweld.torch.settings import NAME
from tileweld.torch.storage import is_ours

_LOWER = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss cosine_embedding_loss
    nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist
    pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
AUTOCAST = DispatchKeySet(DispatchKey.AutocastPrivateUse1)


def _is_cast(x: Any) -> bool:
    return is_ours(x) and x.dtype.is_floating_point and x.dtype != torch.float64


def _widest(args: Any) -> torch.dtype:
    lower = torch.get_autocast_dtype(NAME)
    return lower if all(x.dtype == lower for x in filter(_is_cast, tensors_in(args))) else torch.float32


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, torch.Tensor):
        return x.to(dtype=dtype) if x.dtype != dtype and _is_cast(x) else x
    return [_cast(each, dtype) for each in x] if type(x) is list and x and type(x[0]) is not int else x


def _call(op: OpOverload, choose: Callable[[Any], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        if torch.dtype in map(type, (*args, *kwargs.values())):  # The caller has chosen.
            return op._op(*args, **kwargs)
        return op._op(*[_cast(x, dtype) for x in args], **{name: _cast(x, dtype) for name, x in kwargs.items()})


def _operators(names: str) -> Iterator[OpOverload]:
    for packet in (getattr(torch.ops.aten, name) for name in names.split()):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
                yield op


def kernels() -> Iterator[tuple[OpOverload, Callable[..., Any]]]:
    rules = {_LOWER: lambda _: torch.get_autocast_dtype(NAME), _FLOAT32: lambda _: torch.float32, _WIDEST: _widest}
    for names, choose in rules.items():
        yield from ((op, functools.partial(_call, op, choose)) for op in _operators(names))


def plain_rules() -> Iterator[tuple[OpOverload, bool]]:
    """The operators that take neither a type nor a list of tensors, and whether each is cast to the lower type."""
    for names in (_LOWER, _FLOAT32):
        for op in _operators(names):
            kinds = " ".join(str(formal.real_type) for formal in op._schema.arguments)
            if "ScalarType" not in kinds and "List[Tensor]" not in kinds:
                yield op, names is _LOWER
