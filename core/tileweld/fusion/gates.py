"""Finds gated linear units, as in SwiGLU and GEGLU: two products of the same rows, whose results meet elementwise.

On matrix units one kernel has both, and neither result goes to memory. Some models spell them as the halves of one
product, and those are taken apart first.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tileweld.blueprint.capabilities import Capabilities, fragment_shape, has_matrix_units
from tileweld.dtypes import HALVES
from tileweld.fusion.reach import is_stored_matrix
from tileweld.graph.primitives import Cast, Elementwise, Matmul, Permute, Reshape, Slice
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import Computation, Tensor, ancestors, derive

#: The elements of the widest load.
_ALIGNMENT = 8


def gate_kind(product: Tensor | None, capabilities: Capabilities) -> Hashable:
    """What two products must have in common to be a gate. None if this can't be part of one."""
    if product is None or product.op != Matmul() or not has_matrix_units(capabilities):
        return None
    rows, weights = product.inputs
    if rows.dtype not in HALVES or not fragment_shape(rows.dtype, capabilities):
        return None
    if not is_fixed(weights.size) or weights.size != math.prod(weights.shape[-2:]):
        return None
    views: list[Hashable] = []
    while isinstance(weights.op, Permute | Reshape | Slice):
        views.append(_access(weights))
        weights = weights.inputs[0]
    return (rows, product.shape, type(weights.op), *views) if is_stored_matrix(weights) else None


def _access(view: Tensor) -> Hashable:
    """All of a view that decides how a kernel loads through it."""
    if isinstance(view.op, Slice):
        return view.inputs[0].shape, view.op.steps, tuple(start % _ALIGNMENT for start in view.op.starts)
    return view.inputs[0].shape, view.op.axes if isinstance(view.op, Permute) else view.shape


def with_gates_apart(computation: Computation, capabilities: Capabilities) -> Computation:
    order = ancestors(computation.results)
    users: dict[Tensor, list[Tensor | None]] = defaultdict(list)
    for tensor in computation.results:
        users[tensor].append(None)
    for tensor in order:
        for operand in tensor.inputs:
            users[operand].append(tensor)
    chains = {x: chain for x in order if _is_halved(x, users[x]) and (chain := _chain(x, users, capabilities))}
    if not (gates := _meeting(order, chains)):
        return computation

    new: dict[Tensor, Tensor] = {}
    for x in order:
        inputs = tuple(new[each] for each in x.inputs)
        if inputs and x.inputs[0] in gates:
            new[x] = _half(x, chains[x.inputs[0]], new)
        else:
            new[x] = x if inputs == x.inputs else derive(x.op, inputs, x.origin, x.name)
    return computation.rewritten(new.__getitem__)


def _columns(x: Tensor, first: int, count: int) -> Slice:
    return Slice((0,) * (x.ndim - 1) + (first,), (1,) * x.ndim, (*x.shape[:-1], count))


def _is_halved(x: Tensor, users: Sequence[Tensor | None]) -> bool:
    slices = [user.op for user in users if user is not None and isinstance(user.op, Slice)]
    if len(users) != 2 or len(slices) != 2 or not x.ndim or not is_fixed(x.shape[-1]) or x.shape[-1] % 2:
        return False
    half = x.shape[-1] // 2
    return half > 1 and set(slices) == {_columns(x, first, half) for first in (0, half)}


def _chain(x: Tensor, users: Mapping[Tensor, Sequence[object]], capabilities: Capabilities) -> list[Tensor]:
    """The steps from a product to `x`, if nothing else needs them, and each keeps its columns apart."""
    chain = [x]
    while not gate_kind(x, capabilities):
        if not isinstance(x.op, Cast | Elementwise | Reshape):
            return []
        x = max(x.inputs, key=lambda each: each.ndim)
        if len(users[x]) != 1 or x.size != chain[0].size or x.shape[-1] != chain[0].shape[-1]:
            return []
        chain.append(x)
    # A deeper product may be split along its depth instead, and ragged operands would be padded once for each half.
    depth, half = x.inputs[1].shape[-2], x.shape[-1] // 2
    return chain[::-1] if depth <= half and depth % _ALIGNMENT == half % _ALIGNMENT == 0 else []


def _meeting(order: Sequence[Tensor], wholes: Mapping[Tensor, object]) -> set[Tensor]:
    """Those whose two halves meet in elementwise work."""
    halves: dict[Tensor, set[Tensor]] = {}
    found = set()
    for x in order if wholes else ():
        if x.inputs and x.inputs[0] in wholes:
            halves[x] = {x}
        elif isinstance(x.op, Cast | Elementwise):
            halves[x] = set().union(*(halves.get(each, ()) for each in x.inputs))
            found |= {a.inputs[0] for a in halves[x] for b in halves[x] if a is not b and a.inputs[0] is b.inputs[0]}
    return found


def _half(view: Tensor, chain: Sequence[Tensor], new: Mapping[Tensor, Tensor]) -> Tensor:
    """Computes only the view's columns."""
    assert isinstance(view.op, Slice)
    first, count = view.op.starts[-1], view.shape[-1]

    def narrowed(x: Tensor, user: Tensor) -> Tensor:
        return derive(_columns(x, first, count), [x], user.origin) if x.shape[-1:] == (2 * count,) else x

    earlier, (rows, weights) = chain[0], chain[0].inputs
    result = derive(earlier.op, [new[rows], narrowed(new[weights], earlier)], earlier.origin)
    for step in chain[1:]:
        op = Reshape((*step.shape[:-1], count)) if isinstance(step.op, Reshape) else step.op
        result = derive(op, [result if x is earlier else narrowed(new[x], step) for x in step.inputs], step.origin)
        earlier = step
    return result
