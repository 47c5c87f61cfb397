"""Attention for training, with memory linear in the length.

The forward pass saves no scores. As in FlashAttention, the backward pass computes them again, for one block of queries
at a time. The fused forward kernel has no dropout, so with that the forward pass has blocks too.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tileweld.dtypes import BOOL
from tileweld.frontends.torch.converters.reductions import safe_softmax
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph import tensor as graph
from tileweld.graph.ops.attending import causally
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.primitives import Materialize
from tileweld.torch.opaque import opaque
from tileweld.torch.randomness import new_key, survivors
from tileweld.torch.record import record
from tileweld.torch.settings import lock

aten, own = torch.ops.aten, torch.ops.tileweld
#: A block has a multiple of so many queries, and more than one such only within so many scores.
_QUERIES, _SCORES = 256, 2**22


class Problem(NamedTuple):
    """The arguments that all operators here start with. In a converter, the tensors are the graph's."""

    q: Any
    k: Any
    v: Any
    mask: Any
    #: For dropout, the key of its random numbers.
    seed: Any
    dropout: float
    causal: bool
    scale: float


_PROBLEM = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, float dropout, bool causal, float scale"
_COUNT = len(Problem._fields)
_library = torch.library.Library("tileweld", "FRAGMENT")
# `start` is the position of a block's first query. The last gradient is that of the scores, or of the mask.
_library.define(f"attend_block({_PROBLEM}, SymInt start) -> Tensor")
_library.define(
    f"attend_block_backward({_PROBLEM}, Tensor y, Tensor grad, SymInt start) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(f"attend({_PROBLEM}) -> Tensor")
_library.define(f"attend_backward({_PROBLEM}, Tensor y, Tensor grad, bool of_mask) -> (Tensor, Tensor, Tensor, Tensor)")


def _result_like(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def _block_gradients_like(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """What blocks add up has 32 bits."""
    shapes = k.shape, v.shape, (*q.shape[:3], k.shape[2])
    return q.new_empty(q.shape), *(q.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _gradients_like(*args: Any) -> tuple[Tensor, ...]:
    (q, k, v, mask), of_mask = args[:4], args[-1]
    shapes = k.shape, v.shape, mask.shape if of_mask else [0]
    return q.new_empty(q.shape), *(q.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _grouped(x: graph.Tensor, k: graph.Tensor) -> graph.Tensor:
    """The heads that share keys become more rows of one, so that a product sums over them."""
    batch, heads, rows, width = x.shape
    return ops.reshape(x, (batch, k.shape[1], heads // k.shape[1] * rows, width))


def _transposed(x: graph.Tensor) -> graph.Tensor:
    return ops.permute(x, (0, 1, 3, 2))


def _with_each_key(x: graph.Tensor, k: graph.Tensor) -> graph.Tensor:
    return wide(ops.reshape(_grouped(x, k) @ _transposed(k), (*x.shape[:3], k.shape[2])))


def _weights(problem: Problem, start: Any) -> graph.Tensor:
    # Left to itself, fusion may store the products in 16 bits. They could overflow, and their exponentials lose digits.
    scores, mask = apply(Materialize(), _with_each_key(problem.q, problem.k) * problem.scale), problem.mask
    if mask is not None:
        scores = ops.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + wide(mask)
    if problem.causal:
        scores = causally(scores, start)
    return ops.softmax(scores) if mask is None else safe_softmax(scores, [-1])


def _dropped(x: graph.Tensor, problem: Problem, start: Any) -> graph.Tensor:
    if problem.seed is None:
        return x
    kept = survivors(x.shape, problem.dropout, problem.seed[0], problem.seed[1] + start)
    return ops.where(kept, x * (1 / (1 - problem.dropout)), 0)


@converts("attend_block.tileweld")
def _block(step: Step, *args: Any) -> graph.Tensor:
    problem, start = Problem(*args[:_COUNT]), args[_COUNT]
    weights = narrow(_dropped(_weights(problem, start), problem, start), problem.v.dtype)
    return ops.reshape(_grouped(weights, problem.k) @ problem.v, problem.q.shape)


@converts("attend_block_backward.tileweld")
def _block_backward(step: Step, *args: Any) -> list[graph.Tensor]:
    problem, (y, grad, start) = Problem(*args[:_COUNT]), args[_COUNT:]
    q, k, v = problem[:3]
    weights = _weights(problem, start)
    of_weights = _dropped(_with_each_key(grad, v), problem, start)
    of_scores = weights * (of_weights - ops.sum(wide(grad) * wide(y), -1, keepdims=True))
    # Products take their operands in the inputs' type, as matrix units need.
    kept, of_products = (_grouped(narrow(x, q.dtype), k) for x in (_dropped(weights, problem, start), of_scores))
    of_q = wide(ops.reshape(of_products @ k, q.shape)) * problem.scale
    of_k = wide(_transposed(of_products) @ _grouped(q, k)) * problem.scale
    of_v = wide(_transposed(kept) @ _grouped(grad, k))
    return [of_q, of_k, of_v, of_scores]


def _is_one_block(q: Tensor, k: Tensor) -> bool:
    """With symbolic sizes, false unless that is certain."""
    scores = math.prod(q.shape[:3]) * k.shape[2]
    return statically_known_true(q.shape[2] <= _QUERIES) or statically_known_true(scores <= _SCORES)


def _part_of(mask: Tensor, rows: slice, keys: slice) -> Tensor:
    """An axis that is broadcast stays so."""
    return mask[..., rows if mask.shape[-2] > 1 else slice(None), keys]


def _blocks(problem: Problem) -> Iterator[tuple[Problem, slice, slice]]:
    """Each with its queries and keys. It runs alone, so that all share one Program, and its memory for scores."""
    q, k, v, mask = problem[:4]
    length, count = q.shape[2], k.shape[2]
    size = length if _is_one_block(q, k) else _QUERIES * max(1, _SCORES // (_QUERIES * math.prod(q.shape[:2]) * count))
    for start in range(0, length, size):
        rows, keys = slice(start, start + size), slice(start + size if problem.causal else count)
        part = None if mask is None else _part_of(mask, rows, keys)
        with lock:
            record.flush()
        yield problem._replace(q=q[:, :, rows], k=k[:, :, keys], v=v[:, :, keys], mask=part), rows, keys
    with lock:
        record.flush()


def _in_blocks(*args: Any) -> Tensor:
    parts = [own.attend_block(*block, rows.start) for block, rows, _ in _blocks(Problem(*args))]
    return torch.cat(parts, 2).contiguous()


def _backward_in_blocks(*args: Any) -> tuple[Tensor, ...]:
    problem, (y, grad, with_mask) = Problem(*args[:_COUNT]), args[_COUNT:]
    parts, (of_k, of_v, of_mask) = [], (x.zero_() for x in _gradients_like(*args)[1:])

    def add(block: Problem, rows: slice, keys: slice) -> None:
        """The block's own results die with this call, and so never need memory."""
        of_q, *others, of_scores = own.attend_block_backward(*block, y[:, :, rows], grad[:, :, rows], rows.start)
        parts.append(of_q)
        for total, part in zip((of_k, of_v), others, strict=True):
            total[:, :, keys].add_(part)
        if with_mask:
            _part_of(of_mask, rows, keys).add_(of_scores.sum_to_size(block.mask.shape))

    for each in _blocks(problem):
        add(*each)
    return torch.cat(parts, 2).contiguous(), of_k, of_v, of_mask


_library.impl("attend_block", _result_like, "Meta")
_library.impl("attend_block_backward", _block_gradients_like, "Meta")
_library.impl("attend", _result_like, "Meta")
_library.impl("attend_backward", _gradients_like, "Meta")
# To `torch.compile`, each loop is one operator, whatever the length.
_library.impl("attend", opaque(_in_blocks), "PrivateUse1")
_library.impl("attend_backward", opaque(_backward_in_blocks), "PrivateUse1")


def _forward(problem: Problem) -> Tensor:
    q, k, v, mask, seed, _, causal, scale = problem
    if seed is None:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0]
    return own.attend_block(*problem, 0) if _is_one_block(q, k) else own.attend(*problem)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *args: Any) -> Tensor:
        y = _forward(Problem(*args))
        context.save_for_backward(y, *args[:5])
        context.options = args[5:]
        return y

    @staticmethod
    @opaque
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, *tensors = context.saved_tensors
        problem, wanted = Problem(*tensors, *context.options), context.needs_input_grad
        if torch.is_grad_enabled():
            return _differentiable_gradients(problem, grad, wanted)
        if _is_one_block(problem.q, problem.k):
            found = own.attend_block_backward(*problem, y, grad, 0)
        else:
            found = own.attend_backward(*problem, y, grad, wanted[3])
        # Autograd sums each to its input's shape, and casts it.
        return *(x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=False)), *[None] * 4


def _differentiable_gradients(problem: Problem, grad: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    """For a second derivative. It takes quadratic memory."""
    if problem.seed is not None:
        raise NotImplementedError(
            "Attention with dropout has a second derivative only within "
            "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), as on CUDA"
        )
    # Views tell the inputs apart where they are one tensor.
    inputs = [x.view_as(x) if is_wanted else x for x, is_wanted in zip(problem[:4], wanted, strict=False)]
    spelled = aten.scaled_dot_product_attention.default.decompose
    y = spelled(*inputs, 0.0, problem.causal, scale=problem.scale, enable_gqa=True)
    sources = [x for x, is_wanted in zip(inputs, wanted, strict=False) if is_wanted]
    found = iter(torch.autograd.grad(y, sources, grad, create_graph=True))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


def for_training(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    """A checkpoint may run it once with gradients and once without. Both drop the same weights out."""
    seed = new_key(q) if dropout else None
    if mask is not None:
        mask.expand(*q.shape[:3], k.shape[2])  # It raises if they don't fit.
        mask = torch.atleast_2d(mask)
    problem = Problem(q, k, v, mask, seed, dropout, causal, int(q.shape[3]) ** -0.5 if scale is None else scale)
    return _Attention.apply(*problem)
