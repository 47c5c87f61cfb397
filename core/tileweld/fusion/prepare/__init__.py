"""Fits a graph to a device, so that each operator fits in a kernel and suits one.

| file | job |
|---|---|
| `views.py` | materializes the views that are too large or too slow for a kernel to read through |
| `contractions.py` | rewrites products and convolutions, as `alignment.py` and `tables.py` advise |
| `activations.py` | copies the operands of large products that matrix units couldn't take as they lie |
| `scaling.py` | brings weights into float16's range |
| `reductions.py` | splits long reductions |
| `variances.py` | takes long variances in one sweep |
| `recurrences.py` | lays out a recurrence's operands |
| `results.py` | gives each result a buffer of its own |
"""

from tileweld.blueprint.capabilities import Capabilities, has_matrix_units
from tileweld.fusion.prepare.activations import product
from tileweld.fusion.prepare.contractions import Contractions, shared_bytes
from tileweld.fusion.prepare.recurrences import input_product, recurred
from tileweld.fusion.prepare.reductions import reduced
from tileweld.fusion.prepare.results import returned_concatenations, through_result, with_joined_checks, with_results
from tileweld.fusion.prepare.scaling import measure_constants
from tileweld.fusion.prepare.tables import Tables
from tileweld.fusion.prepare.variances import long_variances, mean_and_squares
from tileweld.fusion.prepare.views import Materializer, Widenings
from tileweld.graph.primitives import Concat, Contraction, Elementwise, Gather, Matmul, Pool, Recurrence, Reduce, Root
from tileweld.graph.primitives.recurrence import InputProduct
from tileweld.graph.tensor import Computation, Tensor, ancestors


def prepare(computation: Computation, capabilities: Capabilities, fuse: bool, half: bool) -> Computation:
    """Afterwards each operator fits in a kernel, and the results are distinct tensors that operators compute."""
    computation = with_joined_checks(computation)
    order = ancestors(each for each in computation.results if each.size)
    if half:
        measure_constants(order)
    views = Materializer(capabilities)
    widenings = Widenings(views)
    tables = Tables(order, capabilities.max_buffer_bytes, half)
    contractions = Contractions(views, tables, order, fuse, half)

    def rebuilt(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        op, origin = tensor.op, tensor.origin
        if not fuse:
            inputs = [views.detached(each, origin) for each in inputs]
        elif has_matrix_units(capabilities):
            inputs = [widenings.own(each, origin) for each in inputs]
        if isinstance(op, Pool) and op.window == inputs[0].shape[1:3] and not any(op.padding):
            op = Reduce(op.kind, (1, 2))  # Global pooling. As a reduction, a team of invocations shares the window.
        match op:
            case Concat():
                return views.concatenated(op, inputs, origin)
            case Elementwise():
                inputs = [views.broadcast_operand(each, tensor.size) for each in inputs]
            case Reduce():
                return reduced(views, op, inputs[0], origin)
            case Gather() if len(shards := tables.shards(inputs[0], 0)) > 1:
                inputs[0] = views.apply(Concat(0), shards, origin)
            case InputProduct():
                return input_product(contractions, inputs, tensor)
            case Matmul() if fuse and op == Matmul():
                return product(contractions, inputs[0], inputs[1], tensor)
            case Contraction():
                return contractions.rebuilt(op, inputs[0], inputs[1], tensor)
            case Recurrence():
                return recurred(views, op, inputs, origin)
            case Root():
                inputs = views.operands(op, inputs)
        return views.apply(op, inputs, origin)

    shared = shared_bytes(order) if fuse else set()
    returned = returned_concatenations(order, computation.results) if fuse else {}
    variances = long_variances(order, capabilities)
    new: dict[Tensor, Tensor] = {}
    for tensor in order:
        if tensor in new:  # It was made along with its concatenation or its mean, below.
            continue
        if variance := variances.get(tensor):
            new[tensor], new[variance.squares] = mean_and_squares(views, variance, new[variance.x])
            continue
        made = rebuilt(tensor, [new[each] for each in tensor.inputs]) if tensor.inputs else tensor
        new[tensor] = views.materialized(made) if tensor in shared else made
        if tensor in returned:
            chain = returned[tensor]
            result, new[tensor] = through_result(views, made, chain)
            new[chain[-1] if chain else tensor] = result
    return with_results(views, computation, new)
