"""Decides which views are materialized: written to memory by a kernel of their own, and not read through."""

from collections.abc import Sequence

from tileweld.blueprint.capabilities import Capabilities
from tileweld.dtypes import FLOAT32, HALVES
from tileweld.fusion.reach import AFFINE_VIEWS, VIEWS, Reaches
from tileweld.graph.primitives import (
    Attention,
    Broadcast,
    Cast,
    Concat,
    Contraction,
    Conv2d,
    Gather,
    Materialize,
    Packed,
    Pad,
    Permute,
    Root,
)
from tileweld.graph.primitives.roots import Access
from tileweld.graph.sizes import typical
from tileweld.graph.tensor import Op, Origin, Tensor, derive

#: Bounds on the code that one read through views may become.
_MAX_VIEW_DEPTH = 24
_MAX_VIEW_LOADS = 32
#: From so many channels, an image is copied if a permute leaves a pixel's channels apart in memory.
_MANY_CHANNELS = 8
#: A broadcast operand is copied only from this size, with so many results for each element, and so many in all.
_LEAST_TABLE, _MANY_USES, _MANY_RESULTS = 2**14, 4, 2**19
#: Up to so many queries take one sweep over the keys, so a copy of those would only add to it.
_FEW_QUERIES = 64


def _scatters_lines(view: Tensor) -> bool:
    return isinstance(view.op, Permute) and view.op.axes[-1] != view.ndim - 1


def _is_paged(x: Tensor) -> bool:
    """Whether it is whole lines that an index picks from memory, as those of a paged KV cache are."""
    while isinstance(x.op, AFFINE_VIEWS) and not _scatters_lines(x):
        x = x.inputs[0]
    return isinstance(x.op, Gather) and x.op.axis < x.inputs[0].ndim - 1 and not isinstance(x.inputs[0].op, VIEWS)


class Materializer:
    """Makes tensors whose operands one kernel can read, within the device's limit on buffers."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.reaches = Reaches()
        self._max_reads = capabilities.max_buffers - 1
        self._materialized: dict[Tensor, Tensor] = {}

    def materialized(self, tensor: Tensor) -> Tensor:
        """The tensor in memory. All who ask share one copy."""
        if tensor not in self._materialized:
            self._materialized[tensor] = derive(Materialize(), [tensor], tensor.origin)
        return self._materialized[tensor]

    def apply(self, op: Op, inputs: Sequence[Tensor], origin: Origin) -> Tensor:
        """Derives a tensor, first materializing the costliest of its views until the rest fit in one kernel."""
        inputs, reaches = list(inputs), self.reaches
        while True:
            sources = reaches.sources(inputs)
            # A contraction's weights get a buffer of their own even if the other operand is the same tensor.
            buffers = len(sources) + (isinstance(op, Contraction) and inputs[1] in reaches[inputs[0]].sources)
            too_deep = max(reaches[each].depth for each in inputs) > _MAX_VIEW_DEPTH
            fits = buffers <= self._max_reads and sources.total() <= _MAX_VIEW_LOADS and not too_deep
            views = [each for each in inputs if isinstance(each.op, VIEWS)]
            if fits or not views:
                break
            costliest = max(views, key=lambda each: (reaches[each].depth * too_deep, reaches[each].sources.total()))
            inputs = [self.materialized(each) if each is costliest else each for each in inputs]
        tensor = derive(op, inputs, origin)
        reaches[tensor]  # Computed now, in order, so that a long chain of views needs no recursion.
        return tensor

    def concatenated(self, op: Concat, inputs: list[Tensor], origin: Origin) -> Tensor:
        """More operands than one kernel can read are joined in batches, and then those are."""
        most = min(self._max_reads, _MAX_VIEW_LOADS // 2)
        while len(inputs) > most:
            batches = [inputs[at : at + most] for at in range(0, len(inputs), most)]
            inputs = [self.materialized(self.apply(op, batch, origin)) for batch in batches]
        return self.apply(op, inputs, origin)

    def detached(self, tensor: Tensor, origin: Origin) -> Tensor:
        """Without fusion, another operator's view is a kernel of its own, unless it leaves memory as it is."""
        if not isinstance(tensor.op, VIEWS) or tensor.origin is origin or self.reaches[tensor].same is not None:
            return tensor
        return self.materialized(tensor)

    def broadcast_operand(self, tensor: Tensor, results: int) -> Tensor:
        """A table that is slow to read, and that many results share, is copied once. Rotary embeddings have such."""
        size = typical(tensor.size)
        if size < _LEAST_TABLE or typical(results) < max(_MANY_RESULTS, _MANY_USES * size):
            return tensor
        view = tensor
        while isinstance(view.op, AFFINE_VIEWS) and not _scatters_lines(view):
            view = view.inputs[0]
        return self.materialized(tensor) if isinstance(view.op, Permute | Concat | Gather | Pad) else tensor

    def operands(self, op: Root, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Contractions and windows read each element many times, so a view that is slow to read is copied once."""
        accesses = op.accesses
        if isinstance(op, Conv2d) and inputs[1].shape[1:3] == (1, 1):  # Such filters serve transposed too.
            accesses = (accesses[0], "matrix")
        if isinstance(op, Attention) and typical(inputs[0].shape[-2]) <= _FEW_QUERIES:
            accesses = tuple("any" if _is_paged(x) else access for x, access in zip(inputs, accesses, strict=True))
        return [self.operand(tensor, access) for tensor, access in zip(inputs, accesses, strict=True)]

    def operand(self, tensor: Tensor, access: Access) -> Tensor:
        if access in ("any", "once"):
            return tensor
        view, chain = tensor, list[Tensor]()
        while isinstance(view.op, AFFINE_VIEWS):
            if access == "image" and _scatters_lines(view) and typical(tensor.shape[-1]) >= _MANY_CHANNELS:
                return self.materialized(tensor)
            chain.append(view)
            view = view.inputs[0]
        if not isinstance(view.op, VIEWS) or isinstance(view.op, Packed):
            return tensor
        # The copy is made before any broadcast, so that what is repeated is written once, as with the heads of keys
        # in grouped-query attention.
        while chain and not isinstance(chain[-1].op, Broadcast):
            view = chain.pop()
        result = self.materialized(view)
        for later in reversed(chain):
            result = self.apply(later.op, [result], later.origin)
        return result


class Widenings:
    """Gives each operator its own cast of a 16-bit tensor to float32. A shared one would have to be stored."""

    def __init__(self, views: Materializer) -> None:
        self._views = views
        self._copies: dict[Tensor, dict[Origin, Tensor]] = {}

    def own(self, tensor: Tensor, user: Origin) -> Tensor:
        if tensor.op != Cast(FLOAT32) or tensor.inputs[0].dtype not in HALVES:
            return tensor
        copies = self._copies.setdefault(tensor, {user: tensor})
        if user not in copies:
            copies[user] = self._views.apply(tensor.op, tensor.inputs, user)
        return copies[user]
