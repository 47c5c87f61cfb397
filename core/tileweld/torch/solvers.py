"""Linear systems, inverses and determinants, from the factorizations. Also the exponential of a matrix."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tileweld.torch.dispatch import spells
from tileweld.torch.factorizations import has_full_precision, identity, places, row_order
from tileweld.torch.stepping import repeated

aten = torch.ops.aten
#: For a norm of at most 1, the next term of Taylor's series is under float32's rounding.
_TAYLOR_TERMS = 10


@spells(aten.linalg_solve_triangular)
def _substituted(a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    if not has_full_precision(a, b):
        return NotImplemented
    if not left:
        return _substituted(a.mT, b.mT, not upper, True, unitriangular).mT
    a, b = a.resolve_conj().resolve_neg(), b.resolve_conj().resolve_neg()

    def step(number: Tensor, x: Tensor) -> tuple[Tensor]:
        k, rows = a.shape[-1] - 1 - number if upper else number, places(x)[0]
        column, solved = a.index_select(-1, k), x.index_select(-2, k)
        solved = solved if unitriangular else solved / column.index_select(-2, k)
        return (torch.where(rows == k, solved, torch.where(rows < k if upper else rows > k, x - column * solved, x)),)

    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return repeated(a.shape[-1], step, b.expand(*batch, *b.shape[-2:]))[0]


@spells(aten.triangular_solve)
def _with_copy(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False) -> Any:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@spells(aten._cholesky_solve_helper)
def _from_cholesky(b: Tensor, triangle: Tensor, upper: bool) -> Tensor:
    lower = triangle.mH if upper else triangle
    return torch.linalg.solve_triangular(lower.mH, torch.linalg.solve_triangular(lower, b, upper=False), upper=True)


@spells(aten.cholesky_inverse)
def _inverse_from_cholesky(triangle: Tensor, upper: bool = False) -> Any:
    if (triangle.diagonal(0, -2, -1) == 0).any():
        return NotImplemented
    return _from_cholesky(identity(triangle, *triangle.shape[-2:]), triangle, upper)


@spells(aten.linalg_lu_solve)
def _from_lu(both: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Any:
    if not left:
        return _from_lu(both, pivots, b.mH, True, not adjoint).mH
    b = b.resolve_conj().expand(*torch.broadcast_shapes(both.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    order, solve = row_order(pivots, both.shape[-1]).long().expand(b.shape), torch.linalg.solve_triangular
    if adjoint:
        x = solve(both.mH, solve(both.mH, b, upper=False), upper=True, unitriangular=True)
        return torch.zeros_like(x).scatter(-2, order, x)
    return solve(both, solve(both, b.gather(-2, order), upper=False, unitriangular=True), upper=True)


@functools.cache
def _transposes(op: Any, dtype: torch.dtype) -> bool:
    """Whether PyTorch's own kernel factors the transpose of a contiguous matrix. That differs between its releases."""
    a = torch.tensor([[1, 1], [0, 1]], dtype=dtype, device="cpu")
    made = op(a, a)[1] if op is aten._linalg_solve_ex else op(a)[-2]
    return bool(made[1, 0])


def _factors(op: Any, a: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Those that the operator's gradient expects, and whether they are of the transpose."""
    is_transposed = a.is_contiguous() and _transposes(op, a.dtype)
    lu, pivots, info = torch.linalg.lu_factor_ex(a.mT if is_transposed else a)
    return lu, pivots, info, is_transposed


@spells(aten._linalg_solve_ex)
def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    both, pivots, info, is_transposed = _factors(aten._linalg_solve_ex, a)
    if check_errors:
        aten._linalg_check_errors(info, "torch.linalg.solve_ex", is_matrix=a.ndim == 2)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = torch.linalg.lu_solve(both, pivots, b[..., None] if is_vector else b, left=left, adjoint=is_transposed)
    return x[..., 0] if is_vector else x, both, pivots, info


@spells(aten.linalg_inv_ex)
def _inverse(a: Tensor, check_errors: bool = False) -> Any:
    both, pivots, info = torch.linalg.lu_factor_ex(a)
    if check_errors:
        aten._linalg_check_errors(info, "linalg.inv_ex", is_matrix=a.ndim == 2)
    return torch.linalg.lu_solve(both, pivots, identity(a, *a.shape[-2:])), info


def _signed_diagonal(both: Tensor, pivots: Tensor) -> Tensor:
    """Each exchange of rows changes the determinant's sign."""
    diagonal = both.diagonal(0, -2, -1)
    return torch.where(pivots == places(both)[1] + 1, diagonal, -diagonal)


@spells(aten._linalg_det)
def _determinant(a: Tensor) -> Any:
    both, pivots, *_ = _factors(aten._linalg_det, a)
    return _signed_diagonal(both, pivots).prod(-1), both, pivots


@spells(aten._linalg_slogdet)
def _sign_and_logarithm(a: Tensor) -> Any:
    both, pivots, *_ = _factors(aten._linalg_slogdet, a)
    diagonal = _signed_diagonal(both, pivots)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), both, pivots


@spells(aten.linalg_matrix_exp)
def _exponential(a: Tensor) -> Any:
    """Scaling and squaring."""
    if not has_full_precision(a):
        return NotImplemented
    if not a.numel():
        return a
    norms = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = norms.log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
    a, one = a * torch.exp2(-halvings), identity(a, *a.shape[-2:])
    (y,) = repeated(_TAYLOR_TERMS, lambda k, y: (one + a @ y / (_TAYLOR_TERMS - k),), one)
    (y,) = repeated(int(halvings.max()), lambda k, y: (torch.where(k < halvings, y @ y, y),), y)
    return torch.where(norms < math.inf, y, math.nan)
