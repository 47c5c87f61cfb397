"""Cholesky, LU and QR factorizations, a column in each step. Every step works on whole matrices, under a mask."""

from typing import Any

import torch
from torch import Tensor

from tileweld.torch.dispatch import spells
from tileweld.torch.stepping import repeated

aten = torch.ops.aten


def places(x: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of its rows, as a column, and of its columns."""
    rows, columns = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape[-2:])
    return rows[:, None], columns


def identity(x: Tensor, rows: int, columns: int) -> Tensor:
    """One for each of x's matrices."""
    return torch.eye(rows, columns, dtype=x.dtype, device=x.device).expand(*x.shape[:-2], rows, columns)


def has_full_precision(*matrices: Tensor) -> bool:
    """PyTorch refuses the other types."""
    return {x.dtype for x in matrices} in ({torch.float32}, {torch.complex64})


def _first_true(flags: Tensor) -> Tensor:
    """LAPACK's `info`: a position from 1, or 0 for none."""
    return torch.nn.functional.pad(flags.int(), (1, 0)).argmax(-1).int()


@spells(aten.linalg_cholesky_ex)
def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    if not has_full_precision(a):
        return NotImplemented

    def step(k: Tensor, a: Tensor) -> tuple[Tensor]:
        columns, column = places(a)[1], a.index_select(-1, k)
        column = column / column.index_select(-2, k).real.sqrt()
        return (torch.where(columns == k, column, torch.where(columns > k, a - column * column.mH, a)),)

    lower = repeated(a.shape[-1], step, a.mH.resolve_conj() if upper else a)[0].tril()
    info = _first_true(~(lower.diagonal(0, -2, -1).real > 0))
    if check_errors:
        aten._linalg_check_errors(info, "linalg.cholesky_ex", is_matrix=a.ndim == 2)
    return lower.mH.resolve_conj() if upper else lower, info


@spells(*[aten.cholesky] if hasattr(aten, "cholesky") else [])  # Newer PyTorch has dropped it.
def _checked_cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.cholesky(a, upper=upper)


def _exchanged(x: Tensor, k: Tensor, other: Tensor) -> Tensor:
    """With row k in the place of each matrix's other row."""
    rows = places(x)[0]
    return x.gather(-2, torch.where(rows == k, other, torch.where(rows == other, k, rows)).long().expand(x.shape))


@spells(aten.linalg_lu_factor_ex)
def _lu(a: Tensor, pivot: bool = True, check_errors: bool = False) -> Any:
    if not has_full_precision(a):
        return NotImplemented

    def step(k: Tensor, a: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor]:
        (rows, columns), column = places(a), a.index_select(-1, k)
        sizes = column.real.abs() + column.imag.abs() if a.is_complex() else column.abs()
        best = torch.where(rows >= k if pivot else rows == k, sizes, -1).argmax(-2, keepdim=True).int()
        a = _exchanged(a, k, best)
        row = a.index_select(-2, k)
        corner = row.index_select(-1, k)
        factors = a.index_select(-1, k) / torch.where(corner == 0, 1, corner)
        below = torch.where(columns == k, factors, a - factors * row)
        pivots = torch.where(columns[: pivots.shape[-1]] == k, best[..., 0] + 1, pivots)
        return torch.where((rows > k) & (columns >= k), below, a), pivots

    count = min(a.shape[-2:])
    both, pivots = repeated(count, step, a, a.new_zeros(*a.shape[:-2], count, dtype=torch.int32))
    info = _first_true(both.diagonal(0, -2, -1) == 0)
    if check_errors:
        aten._linalg_check_errors(info, "torch.linalg.lu_factor_ex", is_matrix=a.ndim == 2)
    return both, pivots, info


def row_order(pivots: Tensor, count: int) -> Tensor:
    """For each row of LU, the one of the matrix that it came from, as a column."""
    message = f"pivots must be from 1 to {count}"
    pivots = torch.ops.tileweld.checked(pivots, (pivots >= 1) & (pivots <= count), message).clamp(1, max(count, 1))

    def step(k: Tensor, order: Tensor) -> tuple[Tensor]:
        return (_exchanged(order, k, pivots.index_select(-1, k)[..., None] - 1),)

    rows = torch.arange(count, dtype=torch.int32, device=pivots.device)[:, None]
    return repeated(pivots.shape[-1], step, rows.expand(*pivots.shape[:-1], count, 1))[0]


@spells(aten.lu_unpack)
def _unpacked(both: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    rows, count = both.shape[-2], min(both.shape[-2:])
    permutation = lower = upper = both.new_empty(0)
    if unpack_pivots:
        permutation = (places(both)[0] == row_order(pivots, rows).mT).to(both.dtype)
    if unpack_data:
        lower, upper = both[..., :count].tril(-1) + identity(both, rows, count), both[..., :count, :].triu()
    return permutation, lower, upper


@spells(aten.linalg_lu)
def _permutation_and_triangles(a: Tensor, pivot: bool = True) -> Any:
    return _unpacked(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2], unpack_pivots=pivot)


def _reflected(x: Tensor, vector: Tensor, factor: Tensor) -> Tensor:
    """(I - τvvᴴ)x."""
    return x - factor * vector * (vector.conj() * x).sum(-2, keepdim=True)


@spells(aten.geqrf)
def _householder(a: Tensor) -> Any:
    """R, with each reflection's vector under its diagonal, and their factors."""
    if not has_full_precision(a) or a.ndim < 2:
        return NotImplemented

    def step(k: Tensor, a: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = places(a)
        column = torch.where(rows >= k, a.index_select(-1, k), 0)
        corner, scale = column.index_select(-2, k), column.abs().amax(-2, keepdim=True)
        is_done = (torch.where(rows == k, column - column.real, column) == 0).all(-2, keepdim=True)
        length = scale * torch.linalg.vector_norm(column / scale, dim=-2, keepdim=True)
        diagonal = torch.where(is_done, corner.real, -length.copysign(corner.real))
        factor = torch.where(is_done, 0, (diagonal - corner) / diagonal)
        vector = torch.where(rows == k, 1, torch.where(is_done, 0, column / (corner - diagonal)))
        a = torch.where(columns > k, _reflected(a, vector, factor.conj()), a)
        a = torch.where((columns == k) & (rows >= k), torch.where(rows == k, diagonal, vector), a)
        return a, torch.where(columns[: factors.shape[-1]] == k, factor[..., 0], factors)

    count = min(a.shape[-2:])
    return repeated(count, step, a, a.new_zeros(*a.shape[:-2], count))


def _times_q(vectors: Tensor, factors: Tensor, x: Tensor) -> Tensor:
    def step(number: Tensor, x: Tensor) -> tuple[Tensor]:
        k, rows = factors.shape[-1] - 1 - number, places(x)[0]
        vector = torch.where(rows > k, vectors.index_select(-1, k), (rows == k).to(x.dtype))
        return (_reflected(x, vector, factors.index_select(-1, k)[..., None]),)

    return repeated(factors.shape[-1], step, x)[0]


@spells(aten.linalg_householder_product)
def _q(vectors: Tensor, factors: Tensor) -> Any:
    if not has_full_precision(vectors, factors):
        return NotImplemented
    return _times_q(vectors, factors, identity(vectors, *vectors.shape[-2:]))


@spells(aten.ormqr)
def _product_with_q(vectors: Tensor, factors: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Any:
    if not has_full_precision(vectors, factors, x):
        return NotImplemented
    q = _times_q(vectors, factors, identity(vectors, vectors.shape[-2], vectors.shape[-2]))
    q = q.mH if transpose else q
    return q @ x if left else x @ q


@spells(aten.linalg_qr)
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    (both, factors), rows = torch.geqrf(a), a.shape[-2]
    kept = rows if mode == "complete" else factors.shape[-1]
    q = a.new_empty(0) if mode == "r" else _times_q(both, factors, identity(a, rows, kept))
    return q, both[..., :kept, :].triu()
