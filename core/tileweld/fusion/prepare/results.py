"""Makes each result of a computation a distinct tensor that a kernel writes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tileweld.fusion.prepare.views import Materializer
from tileweld.fusion.reach import SOURCES, VIEWS
from tileweld.graph.primitives import Concat, Materialize, Permute, Reshape
from tileweld.graph.tensor import FLAG_SEPARATOR, Check, Computation, Op, Origin, Tensor, derive

#: Joining them takes a launch, which is about as dear as two copies.
_MANY_CHECKS = 4


def with_joined_checks(computation: Computation) -> Computation:
    """Where all checks are read anyway, many become one, so that their flags reach the host in one copy."""
    if not computation.blames or len(checks := computation.checks) < _MANY_CHECKS:
        return computation
    flags = [derive(Reshape((1,)), [check.failed], check.failed.origin) for check in checks]
    messages = FLAG_SEPARATOR.join(check.message for check in checks)
    return replace(computation, checks=(Check(derive(Concat(0), flags, Origin("check")), messages),))


def with_results(views: Materializer, computation: Computation, new: Mapping[Tensor, Tensor]) -> Computation:
    """Takes each result from `new`. One that is a view, an input, a constant or an earlier result is copied."""
    taken: set[Tensor] = set()

    def written(old: Tensor) -> Tensor:
        if not old.size:
            return old
        tensor = new[old]
        if isinstance(tensor.op, VIEWS):
            tensor = views.materialized(tensor)
        if tensor in taken or isinstance(tensor.op, SOURCES):
            tensor = derive(Materialize(), [tensor], Origin("copy"))
        taken.add(tensor)
        return tensor

    return computation.rewritten(written)


def returned_concatenations(order: Sequence[Tensor], results: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """The concatenations that are returned and that other operators read too, as attention reads a KV cache.

    Each has the chain of permutes and reshapes that makes it a result.
    """
    readers = Counter(each for tensor in order for each in tensor.inputs)
    found = {}
    for tensor in (each for each in results if each.size):
        chain: list[Tensor] = []
        while isinstance(tensor.op, Permute | Reshape):
            chain.insert(0, tensor)
            tensor = tensor.inputs[0]
        if isinstance(tensor.op, Concat) and sum(readers[each] for each in (tensor, *chain)) > len(chain):
            found[tensor] = chain
    return found


def through_result(views: Materializer, concatenation: Tensor, chain: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Materializes the result at the end of a chain. Gives that, and the concatenation as a view of it.

    Other operators then read the result's buffer, and the concatenation is copied only once.
    """
    x, inverses = concatenation, list[tuple[Op, Origin]]()
    for view in chain:
        inverse = (
            Permute(tuple(map(int, np.argsort(view.op.axes)))) if isinstance(view.op, Permute) else Reshape(x.shape)
        )
        inverses.append((inverse, view.origin))
        x = views.apply(view.op, [x], view.origin)
    x = result = views.materialized(x)
    for op, origin in reversed(inverses):
        x = views.apply(op, [x], origin)
    return result, x
