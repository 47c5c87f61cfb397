"""Joins groups that don't depend on each other (horizontal fusion), to save loads or launches."""

from operator import attrgetter

from tileweld.blueprint.capabilities import has_matrix_units
from tileweld.fusion.clusters import Cluster, Grouper, is_one_matrix, streams, weighted
from tileweld.fusion.reach import VIEWS, behind
from tileweld.graph.primitives import Materialize, Reshape
from tileweld.graph.sizes import at_most, is_fixed, typical
from tileweld.graph.tensor import Tensor

#: Products in one kernel, each with code of its own. More share one if their rows are at most `_SOME_ROWS`.
_MAX_PRODUCTS, _MAX_SMALL_PRODUCTS, _SOME_ROWS = 3, 8, 256
#: On a GPU, a kernel of up to so many positions takes less time than its launch does.
_SMALL_KERNEL = 2**20


def merge_products(grouper: Grouper) -> None:
    """Joins the products of the same rows, as for queries, keys and values, if each alone would idle the device."""
    latest: dict[Tensor, Tensor] = {}
    for each in grouper.in_order():
        if (rows := weighted(root := each.root)) is None or root is None:
            continue
        other = grouper.home[latest[rows]] if rows in latest else each
        if streams(root) is None:
            if not has_matrix_units(grouper.capabilities) or not is_one_matrix(root.inputs[1]) or each.roots > 1:
                continue
            most = _MAX_SMALL_PRODUCTS if at_most(rows.size, _SOME_ROWS * rows.shape[-1]) else _MAX_PRODUCTS
            other = each if other.roots >= most else other
        grouper.joined(other, each)
        latest[rows] = root


def merge_siblings(grouper: Grouper) -> None:
    """Joins elementwise groups that sweep the same tensor, so that it is loaded once."""
    latest: dict[Tensor, Tensor] = {}
    for each in grouper.in_order():
        if each.rooted:
            continue
        swept = {grouper.reaches[operand].same for member in each.members for operand in member.inputs}
        for source in sorted((t for t in each.reads if t in swept and t.size == each.size), key=lambda t: t.serial):
            other = grouper.home[latest[source]] if source in latest else each
            each = grouper.joined(other, each)
            latest[source] = next(iter(each.members))


def merge_copies(grouper: Grouper) -> None:
    """Leaves the copy of a view, such as a concatenation, to a norm that sweeps the same view."""
    norms: dict[Tensor, Tensor] = {}
    for each in grouper.in_order():
        for member in sorted(each.members, key=attrgetter("serial")) if each.rows else ():
            swept = (behind(x, Reshape) for x in member.inputs if x.size == each.size)
            norms |= {view: member for view in swept if isinstance(view.op, VIEWS) and view not in norms}
    for each in grouper.in_order():
        copy, *others = each.members
        if not others and isinstance(copy.op, Materialize) and (view := behind(copy.inputs[0], Reshape)) in norms:
            grouper.joined(grouper.home[norms[view]], each)


def merge_small(grouper: Grouper) -> None:
    """Joins small independent groups of one kind, to save launches.

    Neither kind keeps an intermediate alive for longer: reductions of what one group wrote, as of partial sums, and
    elementwise work from inputs to results, as an optimizer has for each of a model's parameters.
    """
    latest: dict[object, Tensor] = {}
    for each in grouper.in_order():
        if not is_fixed(each.size) or each.size > _SMALL_KERNEL or (kind := _kind_of(grouper, each)) is None:
            continue
        other = grouper.home[latest[kind]] if kind in latest else each
        each = grouper.joined(other, each)
        latest[kind] = next(iter(each.members))


def _kind_of(grouper: Grouper, each: Cluster) -> object:
    computed = [tensor for tensor in each.reads if tensor in grouper.home and typical(tensor.size) > 1]
    if each.rows is not None:
        swept = grouper.producers(tensor for tensor in computed if typical(tensor.size) == each.size)
        return (each.rows, swept[0]) if len(swept) == 1 else None
    shapes = {tensor.shape for tensor in each.members}
    are_plain = all(grouper.reaches[x].same is not None or x.size == 1 for y in each.members for x in y.inputs)
    is_update = not (each.rooted or computed) and each.writes <= grouper.results and are_plain
    return frozenset(shapes) if is_update else None
