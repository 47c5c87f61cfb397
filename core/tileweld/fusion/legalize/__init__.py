"""Rewrites a computation in the types that kernels have.

int64 becomes int32 words. With `precision="float16"`, bfloat16 becomes float32, which that stores as it sees fit.
"""

import functools
from dataclasses import replace

from tileweld.dtypes import FLOAT32, INT64, Types
from tileweld.fusion.legalize import int64
from tileweld.fusion.legalize.int64 import Legal
from tileweld.fusion.legalize.words import Words
from tileweld.graph import primitives as p
from tileweld.graph.intervals import intervals
from tileweld.graph.ops.call import acting_as, apply
from tileweld.graph.tensor import Computation, Scope, Tensor, ancestors

_BFLOAT16 = Types("bfloat16")


def legalize(computation: Computation, half: bool) -> Computation:
    order = ancestors((*computation.inputs.values(), *computation.results))
    widens = half and any(x.dtype in _BFLOAT16 for x in order)
    if not widens and all(x.dtype != INT64 for x in order):
        return computation
    scope, bounds = Scope(sealed=True), intervals(order, computation.narrow_inputs)
    origin = functools.cache(lambda old: replace(old, scope=scope))
    new: dict[Tensor, Legal] = {}
    for x in order:
        operands = [new[each] for each in x.inputs]
        with acting_as(origin(x.origin)):
            if widens:
                operands = [_as_needed(x, *pair) for pair in zip(x.inputs, operands, strict=True)]
            if any(each.dtype == INT64 for each in (x, *x.inputs)):
                new[x] = int64.legal(x, operands, bounds)
            elif widens and x.dtype in _BFLOAT16 and isinstance(x.op, p.Decode):
                new[x] = apply(replace(x.op, dtype=FLOAT32), *map(int64.low_word, operands))
            elif widens and x.dtype in _BFLOAT16 and isinstance(x.op, p.Cast) and not x.op.rounds:
                new[x] = operands[0]
            else:
                new[x] = apply(x.op, *map(int64.low_word, operands), name=x.name)

    def is_paired(x: Tensor) -> bool:
        return isinstance(new[x], Words) or (x.dtype == INT64 and computation.wide_outputs)

    def written(x: Tensor) -> Tensor:
        with acting_as(origin(x.origin)):
            if is_paired(x):
                return int64.interleaved(int64.pair(new[x]))
            result = int64.low_word(new[x])
            return apply(p.Cast(x.dtype), result) if x.dtype in _BFLOAT16 and result.dtype != x.dtype else result

    def read(x: Tensor) -> Tensor:
        return int64.buffer_of(given) if isinstance(given := new[x], Words) else given

    inputs, outputs = computation.inputs, computation.outputs
    return replace(
        computation,
        inputs={name: read(x) for name, x in inputs.items()},
        outputs={name: written(x) for name, x in outputs.items()},
        checks=tuple(replace(check, failed=written(check.failed)) for check in computation.checks),
        host_types={name: INT64 for name, x in outputs.items() if x.dtype == INT64} | computation.host_types,
        input_types={name: INT64 for name, x in inputs.items() if x.dtype == INT64} | computation.input_types,
        paired_inputs={name: x.shape for name, x in inputs.items() if isinstance(new[x], Words)},
        paired_outputs={name: x.shape for name, x in outputs.items() if is_paired(x)},
    )


def _as_needed(user: Tensor, old: Tensor, operand: Legal) -> Legal:
    """An operand that was bfloat16, in float32. A user's kernel, and a cache that grows in place, keep their types."""
    if isinstance(operand, Words) or old.dtype not in _BFLOAT16:
        return operand
    wanted = old.dtype if isinstance(user.op, p.Custom | p.Append) else FLOAT32
    return operand if operand.dtype == wanted else apply(p.Cast(wanted), operand)
