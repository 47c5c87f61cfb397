"""Operators on complex numbers, as operators on their real and imaginary parts.

Those that move or add elements take each part alone, products take each pair of parts, and the others have formulas.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from tileweld.frontends.torch.composed.table import decomposes
from tileweld.torch.dispatch import COMPLEX

aten = torch.ops.aten
spells = functools.partial(decomposes, table=COMPLEX)


def parts(z: Any) -> tuple[Any, ...]:
    """Of a tensor, a number, or a list of tensors."""
    if isinstance(z, list | tuple):
        return tuple(map(list, zip(*map(parts, z), strict=True)))
    if not isinstance(z, Tensor):
        return z.real, z.imag
    return (z.real.resolve_neg(), z.imag.resolve_neg()) if z.is_complex() else (z, torch.zeros_like(z))


def _is_complex(z: Any) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


@spells(aten.complex)
def _checked_pair(real: Tensor, imag: Tensor) -> Any:
    is_valid = real.dtype == imag.dtype and real.dtype in (torch.float32, torch.float16)
    return joined(real, imag) if is_valid else NotImplemented


def joined(real: Tensor, imag: Tensor) -> Tensor:
    pairs = torch.stack(torch.broadcast_tensors(real, imag), -1).contiguous()
    return torch.view_as_complex(pairs if pairs.is_floating_point() else pairs.float())


#: For each linear operator, the positions of the arguments that hold elements.
_LINEAR = {
    (0,): "neg sum sum.dim_IntList mean mean.dim cumsum cat flip repeat embedding index_select gather index.Tensor "
    "_unsafe_index.Tensor scalar_tensor reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
    "replication_pad2d replication_pad3d",
    (1,): "full",
    (0, 1): "slice_scatter select_scatter diagonal_scatter",
    (1, 2): "where.self",
    (0, 2): "constant_pad_nd index_put _unsafe_index_put masked_scatter",
    (0, 3): "scatter.src scatter.value scatter_add",
}


def _each_part(op: OpOverload, positions: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
    if (dtype := kwargs.get("dtype")) is not None:
        if not dtype.is_complex:
            return NotImplemented
        kwargs["dtype"] = dtype.to_real()
    split = [parts(x) if at in positions else (x, x) for at, x in enumerate(args)]
    return joined(*(op(*each, **kwargs) for each in zip(*split, strict=True)))


for _positions, _names in _LINEAR.items():
    for _name in _names.split():
        _kind, _, _which = _name.partition(".")
        _op = getattr(getattr(aten, _kind), _which or "default")
        COMPLEX[_op] = functools.partial(_each_part, _op, _positions)


@spells(aten._to_copy)
def _cast(z: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = dtype or z.dtype
    if not dtype.is_complex:
        return z != 0 if dtype == torch.bool else z.real.to(dtype)
    if not z.is_complex():
        return joined(*parts(z.to(dtype.to_real())))
    pairs = aten._to_copy.default(torch.view_as_real(z), dtype=dtype.to_real(), memory_format=torch.contiguous_format)
    return torch.view_as_complex(pairs)


@spells(aten.add.Tensor, aten.add.Scalar)
def _add(a: Tensor, b: Any, alpha: Any = 1) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b if alpha == 1 else b * alpha)
    return joined(p + r, q + s)


@spells(aten.sub.Tensor, aten.sub.Scalar)
def _subtract(a: Tensor, b: Any, alpha: Any = 1) -> Tensor:
    return _add(a, b, -alpha)


def _product(times: Callable[..., Tensor], a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b)
    if not _is_complex(b):
        return joined(times(p, r), times(q, r))
    if not _is_complex(a):
        return joined(times(p, r), times(p, s))
    return joined(times(p, r) - times(q, s), times(p, s) + times(q, r))


spells(aten.mul.Tensor, aten.mul.Scalar)(functools.partial(_product, torch.mul))


@spells(aten.addcmul)
def _add_product(x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    return x + value * a * b


@spells(aten.addcdiv)
def _add_quotient(x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    return x + value * a / b


@spells(aten.lerp.Scalar, aten.lerp.Tensor)
def _interpolate(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    return start + weight * (end - start)


def _matrix_product(times: Callable[..., Tensor], a: Tensor, b: Tensor) -> Any:
    return _product(times, a, b) if a.dtype == b.dtype else NotImplemented


for _op in (aten.mm.default, aten.bmm.default, aten.dot.default, aten.mv.default):
    COMPLEX[_op] = functools.partial(_matrix_product, _op)


@spells(aten.vdot)
def _inner_product(a: Tensor, b: Tensor) -> Any:
    return _matrix_product(torch.dot, a.conj(), b)


@spells(aten.addmm)
def _affine(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    y = torch.mm(a, b) * alpha
    return y + bias.expand(y.shape) * beta if beta else y


@spells(aten.div.Tensor, aten.div.Scalar)
def _divide(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b)
    if not _is_complex(b):
        return joined(p / r, q / r)
    if not isinstance(b, Tensor):
        return a * (1 / b) if b else _divide(a, 0.0)
    # The divisor is scaled first, so that its square stays in range.
    scale = torch.maximum(r.abs(), s.abs())
    r, s = torch.where(scale == 0, 1, r / scale), torch.where(scale == 0, 0, s / scale)
    square = r * r + s * s
    return joined((p * r + q * s) / square / scale, (q * r - p * s) / square / scale)


@spells(aten.eq.Tensor, aten.eq.Scalar)
def _equal(a: Tensor, b: Any) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b)
    return (p == r) & (q == s)


spells(aten.ne.Tensor, aten.ne.Scalar)(lambda a, b: ~_equal(a, b))


def _on_truths(op: OpOverload, *args: Any) -> Tensor:
    return op(*(x != 0 if isinstance(x, Tensor) else x for x in args))


for _op in (
    *(getattr(aten, f"logical_{kind}").default for kind in ("and", "or", "xor", "not")),
    *(aten.any.default, aten.any.dim, aten.any.dims),
):
    COMPLEX[_op] = functools.partial(_on_truths, _op)


@spells(aten.polar)
def _polar(size: Tensor, angle: Tensor) -> Any:
    return _checked_pair(size * angle.cos(), size * angle.sin()) if size.dtype == angle.dtype else NotImplemented


def _exp(x: Tensor, y: Tensor) -> Tensor:
    size = x.exp()
    return joined(size * y.cos(), torch.where(y == 0, y, size * y.sin()))


def _log1p(x: Tensor, y: Tensor) -> Tensor:
    is_small = (x.abs() < 0.5) & (y.abs() < 0.5)
    size = torch.where(is_small, (x * (2 + x) + y * y).log1p() / 2, torch.hypot(x + 1, y).log())
    return joined(size, torch.atan2(y, x + 1))


def _sqrt(x: Tensor, y: Tensor) -> Tensor:
    larger = (torch.hypot(x, y) / 2 + x.abs() / 2).sqrt()
    smaller = torch.where(larger == 0, 0, y.abs() / (2 * larger))
    return joined(torch.where(x >= 0, larger, smaller), torch.where(x >= 0, smaller, larger).copysign(y))


def _tanh(x: Tensor, y: Tensor) -> Tensor:
    """Beyond 20, the real part is ±1 to every digit."""
    sinh, cos = (x := x.clamp(-20, 20)).sinh(), y.cos()
    divisor = sinh * sinh + cos * cos
    return joined(sinh * x.cosh() / divisor, y.sin() * cos / divisor)


def _roots(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """The parts of √(1 - z) and √(1 + z), from which Kahan's formulas get the inverse sine and cosine."""
    return *parts(_sqrt(1 - x, -y)), *parts(_sqrt(1 + x, y))


def _asin(x: Tensor, y: Tensor) -> Tensor:
    p, q, r, s = _roots(x, y)
    return joined(torch.atan2(x, p * r - q * s), (p * s - q * r).asinh())


def _acos(x: Tensor, y: Tensor) -> Tensor:
    p, q, r, s = _roots(x, y)
    return joined(2 * torch.atan2(p, r), (r * q - s * p).asinh())


def _acosh(x: Tensor, y: Tensor) -> Tensor:
    real, imag = parts(_acos(x, y))
    return joined(imag.abs(), real.copysign(y))


def _atanh(x: Tensor, y: Tensor) -> Tensor:
    (p, q), (r, s) = parts(_log1p(x, y)), parts(_log1p(-x, -y))
    return joined((p - r) / 2, (q - s) / 2)


def _turned(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """f(iz) / i, which for an odd function exchanges the parts before and after."""
    return lambda x, y: joined(*parts(function(y, x))[::-1])


def _direction(x: Tensor, y: Tensor) -> Tensor:
    size = torch.hypot(x, y)
    return joined(*(torch.where(size == 0, 0, part / size) for part in (x, y)))


#: Each takes the two parts.
_FORMULAS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "abs": torch.hypot,
    "angle": lambda x, y: torch.atan2(y, x),
    "sgn": _direction,
    "_conj_physical": lambda x, y: joined(x, -y),
    "isnan": lambda x, y: x.isnan() | y.isnan(),
    "isinf": lambda x, y: x.isinf() | y.isinf(),
    "reciprocal": lambda x, y: _divide(1.0, joined(x, y)),
    "sqrt": _sqrt,
    "rsqrt": lambda x, y: _sqrt(x, y).reciprocal(),
    "exp": _exp,
    "exp2": lambda x, y: _exp(x * math.log(2), y * math.log(2)),
    "expm1": lambda x, y: joined(x.expm1() * y.cos() - 2 * (y / 2).sin() ** 2, x.exp() * y.sin()),
    "sigmoid": lambda x, y: (_tanh(x / 2, y / 2) + 1) / 2,
    "silu": lambda x, y: joined(x, y) * joined(x, y).sigmoid(),
    "log": lambda x, y: joined(torch.hypot(x, y).log(), torch.atan2(y, x)),
    "log2": lambda x, y: joined(x, y).log() / math.log(2),
    "log10": lambda x, y: joined(x, y).log() / math.log(10),
    "log1p": _log1p,
    "sin": lambda x, y: joined(x.sin() * y.cosh(), x.cos() * y.sinh()),
    "cos": lambda x, y: joined(x.cos() * y.cosh(), -x.sin() * y.sinh()),
    "sinh": lambda x, y: joined(x.sinh() * y.cos(), x.cosh() * y.sin()),
    "cosh": lambda x, y: joined(x.cosh() * y.cos(), x.sinh() * y.sin()),
    "tanh": _tanh,
    "tan": _turned(_tanh),
    "asin": _asin,
    "asinh": _turned(_asin),
    "acos": _acos,
    "acosh": _acosh,
    "atanh": _atanh,
    "atan": _turned(_atanh),
}


def _by_formula(formula: Callable[[Tensor, Tensor], Tensor], z: Tensor) -> Tensor:
    return formula(*parts(z))


for _name, _formula in _FORMULAS.items():
    spells(getattr(aten, _name))(functools.partial(_by_formula, _formula))


@spells(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(base: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor) and exponent in (1, 2, 3):
        return functools.reduce(torch.mul, [base] * int(exponent.real))
    like = base if isinstance(base, Tensor) else exponent
    base, exponent = (torch.as_tensor(z, dtype=torch.complex64, device=like.device) for z in (base, exponent))
    y = torch.where((base == 0) & (exponent.real > 0), 0, (base.log() * exponent).exp())
    return torch.where(exponent == 0, 1, y)


@spells(aten.cumprod)
def _running_product(z: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each pass doubles the stretch that an element is the product of."""
    y, shift = z.to(dtype or z.dtype).reshape(z.shape or 1).movedim(dim, -1), 1
    while shift < y.shape[-1]:
        y = torch.cat([y[..., :shift], y[..., shift:] * y[..., :-shift]], -1)
        shift *= 2
    return y.movedim(-1, dim).reshape(z.shape)


@spells(aten.prod, aten.prod.dim_int)
def _whole_product(z: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    z = z.to(dtype or z.dtype)
    lines = z.reshape(-1) if dim is None or not z.ndim else z.movedim(dim, -1)
    y = lines.cumprod(-1)[..., -1] if lines.shape[-1] else lines.new_ones(lines.shape[:-1])
    return y.unsqueeze(dim) if keepdim and z.ndim and dim is not None else y


@spells(aten.linalg_vector_norm)
def _norm(z: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    return aten.linalg_vector_norm.default(z.abs(), *args, dtype=dtype and dtype.to_real())


@spells(aten.var.correction)
def _variance(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.add(*(aten.var.correction(part, *args, **kwargs) for part in parts(z)))


@spells(aten.var_mean.correction)
def _variance_and_mean(z: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variances, means = zip(*(aten.var_mean.correction(part, *args, **kwargs) for part in parts(z)), strict=True)
    return torch.add(*variances), joined(*means)
