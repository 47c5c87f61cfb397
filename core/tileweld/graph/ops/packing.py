"""Arm Compute Library's reshaped layouts for the operands of a matrix product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from tileweld.errors import GraphError
from tileweld.graph.ops.call import apply, integer, operator
from tileweld.graph.ops.shapes import pad, permute, reshape
from tileweld.graph.primitives import Materialize
from tileweld.graph.tensor import Shape, Tensor

_WIDTHS = (1, 2, 3, 4, 8, 16)


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """An invocation multiplies m0×k0 by k0×n0 blocks. A row of a reshaped operand holds v0, or h0, blocks together."""

    m0: int = 4
    n0: int = 4
    k0: int = 4
    v0: int = 1
    h0: int = 1
    interleave_lhs: bool = True
    interleave_rhs: bool = True
    transpose_lhs: bool = False
    transpose_rhs: bool = True
    #: Whether the operand is reshaped at all. If not, the product reads it as it is.
    reshape_lhs: bool = True
    reshape_rhs: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                value = integer(value, f"GemmConfig: {field.name}")
            elif not isinstance(value, int | np.bool_) or value not in (0, 1):
                raise GraphError(f"GemmConfig: {field.name} must be True or False, but is {value!r}")
            object.__setattr__(self, field.name, value if field.type is int else bool(value))
        for name, valid, allowed in (
            ("m0", 1 <= self.m0 <= 8, "from 1 to 8"),
            ("n0", self.n0 in _WIDTHS, "1, 2, 3, 4, 8 or 16"),
            ("k0", self.k0 in _WIDTHS, "1, 2, 3, 4, 8 or 16"),
            ("v0", self.v0 >= 1, "at least 1"),
            ("h0", self.h0 >= 1, "at least 1"),
        ):
            if not valid:
                raise GraphError(f"GemmConfig: {name} must be {allowed}, but is {getattr(self, name)}")


def checked(config: object) -> GemmConfig:
    if not isinstance(config, GemmConfig):
        raise GraphError(f"the configuration must be a tw.GemmConfig, but is {config!r}")
    return config


#: By (interleave, transpose). The axes are b: batch, g: group of blocks, v: block within its group, m: row within its
#: block, d: block along the depth, k: column within its block.
_ORDERS = {(False, False): "bgdvmk", (True, False): "bgdmvk", (False, True): "bgdvkm", (True, True): "bgdkvm"}


def _reorder(x: Tensor, have: str, want: str) -> Tensor:
    return permute(x, [have.index(axis) for axis in want])


@dataclass(frozen=True)
class Packing:
    """One operand's shape, its blocked axes in their order there and when packed, and their sizes."""

    shape: Shape
    plain: str
    packed: str
    sizes: dict[str, int]

    @staticmethod
    def of(x: Tensor, config: GemmConfig, left: bool) -> "Packing":
        c = checked(config)
        if x.ndim < 2:
            raise GraphError(f"{x} has rank {x.ndim}, but a matrix has at least 2")
        if left:
            (rows, depth), m, v, order = x.shape[-2:], c.m0, c.v0, _ORDERS[c.interleave_lhs, c.transpose_lhs]
        else:
            (depth, rows), m, v, order = x.shape[-2:], c.n0, c.h0, _ORDERS[c.interleave_rhs, not c.transpose_rhs]
        sizes = {"b": math.prod(x.shape[:-2]), "g": -(-rows // (m * v)), "v": v, "m": m}
        return Packing(x.shape, "bgvmdk" if left else "bdkgvm", order, sizes | {"d": -(-depth // c.k0), "k": c.k0})

    def _extents(self, axes: Sequence[str]) -> list[int]:
        return [math.prod(self.sizes[axis] for axis in merged) for merged in axes]

    @property
    def _padded(self) -> Shape:
        return (*self.shape[:-2], *self._extents(("gvm", "dk") if self.plain[1] == "g" else ("dk", "gvm")))

    def pack(self, x: Tensor) -> Tensor:
        x = pad(x, [(0, want - have) for have, want in zip(self.shape, self._padded, strict=True)])
        x = _reorder(reshape(x, self._extents(self.plain)), self.plain, self.packed)
        return apply(Materialize(), reshape(x, (*self.shape[:-2], *self._extents(("g", "dvmk")))))

    def unpack(self, packed: Tensor) -> Tensor:
        """The matrix again, as a view through which a kernel reads the packed memory."""
        x = _reorder(reshape(packed, self._extents(self.packed)), self.packed, self.plain)
        return reshape(x, self._padded)[..., : self.shape[-2], : self.shape[-1]]


@operator
def pack_lhs(a: Tensor, config: GemmConfig) -> Tensor:
    """The reshaped layout of a left operand (..., M, K)."""
    return Packing.of(a, config, left=True).pack(a)


@operator
def pack_rhs(b: Tensor, config: GemmConfig) -> Tensor:
    """The reshaped layout of a right operand (..., K, N)."""
    return Packing.of(b, config, left=False).pack(b)
