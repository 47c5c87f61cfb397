"""Groups operators into kernels: one root, or several reductions of the same rows, with elementwise work around."""

from collections.abc import Sequence
from itertools import accumulate

from tileweld.blueprint.capabilities import Capabilities, has_matrix_units
from tileweld.fusion import merging
from tileweld.fusion.clusters import Cluster, Grouper
from tileweld.fusion.deferral import cheaper_in_readers
from tileweld.graph.sizes import typical
from tileweld.graph.tensor import Tensor


def cluster(results: Sequence[Tensor], capabilities: Capabilities, fuse: bool) -> list[Cluster]:
    """Gives the clusters in an order in which they can run."""
    grouper = Grouper(results, capabilities, fuse, set())
    defers = fuse and has_matrix_units(capabilities)
    if defers and (late := cheaper_in_readers(grouper.home, grouper.readers, grouper.reaches, set(results))):
        grouper = Grouper(results, capabilities, fuse, late)
    if fuse:
        merging.merge_products(grouper)
    for each in grouper.in_order():
        grouper.try_inlining(each)
    for each in grouper.in_order() if defers else ():
        grouper.try_folding(each)
    if fuse:
        merging.merge_siblings(grouper)
    if fuse and capabilities.kind == "gpu":
        merging.merge_copies(grouper)
        merging.merge_small(grouper)
    # With many results, as a forward pass has, what the early ones are made from would wait in buffers until the end.
    orders = grouper.in_order(), grouper.in_order(key=lambda each: each.after.bit_count())
    return min(orders, key=lambda order: _most_waiting(order, grouper.results))


def _most_waiting(order: Sequence[Cluster], results: set[Tensor]) -> int:
    """The most elements of intermediates that are alive at once."""
    last_read = {tensor: at for at, each in enumerate(order) for tensor in each.reads}
    changes = [0] * (len(order) + 1)
    for at, each in enumerate(order):
        for tensor in each.writes - results:
            changes[at] += typical(tensor.size)
            changes[last_read.get(tensor, at) + 1] -= typical(tensor.size)
    return max(accumulate(changes))
