"""Groups operators into kernels: one root, or several reductions of the same rows, with elementwise work around.

An operator joins the groups that compute its operands, where it needs them only at its own position. A group of
elementwise operators that just one other group reads is then recomputed there, and groups that sweep the same tensor
are merged.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter

from tileweld.blueprint.capabilities import Capabilities, has_matrix_units, most_sweeps
from tileweld.dtypes import is_float
from tileweld.fusion.deferral import CHEAP, cheaper_in_readers, cost
from tileweld.fusion.gates import gate_kind
from tileweld.fusion.reach import SOURCES, VIEWS, Reaches, chooses_experts, is_stored_matrix
from tileweld.graph.primitives import (
    Append,
    Cast,
    Concat,
    Contraction,
    Gather,
    Materialize,
    Matmul,
    Packed,
    Permute,
    Recurrence,
    Reduce,
    Reshape,
    Root,
    Slice,
)
from tileweld.graph.sizes import at_most, is_fixed, typical
from tileweld.graph.tensor import Shape, Tensor, ancestors

#: Operators in one kernel. An epilogue's code is repeated for each piece of a tile, so it gets fewer.
_MAX_WEIGHT = 160
_MAX_EPILOGUE_WEIGHT = 64
_MAX_INLINED_WEIGHT = 48
#: A root with fewer terms than this computes its elementwise operands itself. That repeats work, but costs less than
#: launching a kernel for them.
_SMALL_ROOT = 2**24
_FEW_ROWS = 4
_SHORT_ROW = 2**12
#: The longest row whose norm a product computes.
_FOLDED_ROW = 2**14
#: Products in one kernel, each with code of its own. More share one if their rows are at most `_SOME_ROWS`.
_MAX_PRODUCTS, _MAX_SMALL_PRODUCTS, _SOME_ROWS = 3, 8, 256
#: On a GPU, a kernel of up to so many positions takes less time than its launch does.
_SMALL_KERNEL = 2**20


@dataclass(eq=False)
class Cluster:
    """A group while it grows."""

    #: How many positions its kernel has.
    size: int
    root: Tensor | None
    reason: str
    #: A bit for each cluster that became this one, and for each that it must run after.
    bits: int
    after: int = 0
    users: set[Cluster] = field(default_factory=set)
    members: set[Tensor] = field(default_factory=set)
    #: Operators that are recomputed wherever members need them.
    inlined: set[Tensor] = field(default_factory=set)
    reads: set[Tensor] = field(default_factory=set)
    writes: set[Tensor] = field(default_factory=set)
    weight: int = 0

    @property
    def rooted(self) -> bool:
        return self.root is not None

    @property
    def roots(self) -> int:
        return sum(isinstance(x.op, Root) for x in self.members)

    @property
    def rows(self) -> tuple[Shape, Shape] | None:
        return _rows(self.root) if self.root is not None and isinstance(self.root.op, Reduce) else None

    @property
    def sweep(self) -> object:
        """What the roots of one kernel must have in common; None if its root must be the only one."""
        return self.rows or _streams(self.root)


def _squeezed(shape: Shape) -> Shape:
    return shape[next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape)) :]


def _rows(reduction: Tensor) -> tuple[Shape, Shape]:
    """A key that is equal for two reductions if they reduce the same rows."""
    return _squeezed(reduction.inputs[0].shape), _squeezed(reduction.shape)


def _weighted(root: Tensor | None) -> Tensor | None:
    """The rows that a product takes through one matrix of weights."""
    if root is None or root.op != Matmul() or not is_float(root.dtype):
        return None
    rows, weights = root.inputs
    if weights.size != math.prod(weights.shape[-2:]):
        return None
    while isinstance(weights.op, Concat | Permute | Reshape | Slice):
        weights = weights.inputs[0]
    return rows if isinstance(weights.op, Packed) or is_stored_matrix(weights) else None


def _streams(root: Tensor | None) -> Tensor | None:
    """As `_weighted`, but only if the rows are few. Such products of one tensor can share their invocations."""
    rows = _weighted(root)
    return rows if rows is not None and is_fixed(rows.size) and rows.size <= _FEW_ROWS * rows.shape[-1] else None


def _is_one_matrix(weights: Tensor) -> bool:
    """Stored or packed, and not joined from shards."""
    while isinstance(weights.op, Permute | Reshape):
        weights = weights.inputs[0]
    return isinstance(weights.op, Packed) or is_stored_matrix(weights)


def _stages_its_rows(root: Tensor, operand: Tensor) -> bool:
    """Whether short rows each meet a packed expert. A workgroup computes its row once, for all its columns."""
    if root.op != Matmul() or operand is not root.inputs[0] or not chooses_experts(weights := root.inputs[1]):
        return False
    while isinstance(weights.op, Gather | Permute | Reshape):
        weights = weights.inputs[0]
    return isinstance(weights.op, Packed) and at_most(operand.shape[-2], 1) and at_most(operand.shape[-1], _SHORT_ROW)


def _behind_reshapes(x: Tensor) -> Tensor:
    return _behind_reshapes(x.inputs[0]) if isinstance(x.op, Reshape) else x


def _are_independent(a: Cluster, b: Cluster) -> bool:
    return not (a.after & b.bits or b.after & a.bits)


def cluster(results: Sequence[Tensor], capabilities: Capabilities, fuse: bool) -> list[Cluster]:
    """Gives the clusters in an order in which they can run."""
    grouper = _Grouper(results, capabilities, fuse, set())
    defers = fuse and has_matrix_units(capabilities)
    if defers and (late := cheaper_in_readers(grouper.home, grouper.readers, grouper.reaches, set(results))):
        grouper = _Grouper(results, capabilities, fuse, late)
    if fuse:
        grouper.merge_products()
    for each in grouper.in_order():
        grouper.try_inlining(each)
    for each in grouper.in_order() if defers else ():
        grouper.try_folding(each)
    if fuse:
        grouper.merge_siblings()
    if fuse and capabilities.kind == "gpu":
        grouper.merge_copies()
        grouper.merge_small()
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


class _Grouper:
    def __init__(self, results: Sequence[Tensor], capabilities: Capabilities, fuse: bool, late: set[Tensor]) -> None:
        self.results, self.capabilities, self.fuse, self.late = set(results), capabilities, fuse, late
        self.max_buffers = capabilities.max_buffers
        self.reaches = Reaches()
        self.operators = []
        #: The operators that read each tensor, through views or directly.
        self.readers: dict[Tensor, set[Tensor]] = defaultdict(set)
        for tensor in ancestors(results):
            self.reaches[tensor]  # Asked for in order, a long chain of views needs no recursion.
            if not isinstance(tensor.op, VIEWS + SOURCES):
                self.operators.append(tensor)
                for source in self.reaches.sources(tensor.inputs):
                    self.readers[source].add(tensor)
        self.home: dict[Tensor, Cluster] = {}
        self.count = 0
        for tensor in self.operators:
            self.place(tensor)

    def producers(self, tensors: Iterable[Tensor]) -> list[Cluster]:
        found = {self.home[tensor] for tensor in tensors if tensor in self.home}
        return sorted(found, key=lambda each: each.bits)

    def place(self, tensor: Tensor) -> None:
        rooted = isinstance(tensor.op, Root)
        size = tensor.inputs[0].size if isinstance(tensor.op, Reduce) else tensor.size
        own = Cluster(size, tensor if rooted else None, "it reads only inputs and constants", 1 << self.count)
        self.count += 1
        own.members, own.writes, own.weight = {tensor}, {tensor}, 1
        own.reads = set(self.reaches.sources(tensor.inputs))
        producers = self.producers(own.reads)
        self.home[tensor] = own
        for producer in producers:
            own.after |= producer.after | producer.bits
            producer.users.add(own)
        # Rooted groups first: elementwise ones that are left out can still be inlined.
        latest = [each for each in producers if not any(other.after & each.bits for other in producers)]
        for producer in sorted(latest, key=lambda each: (each.root is None, -each.bits)):
            obstacle = (
                self.obstacle(tensor, producer) or self.clash(producer, own, tensor) or self.excess(producer, own)
            )
            if not obstacle:
                own = self.merge(producer, own)
            elif own.weight == 1:
                own.reason = obstacle

    def obstacle(self, tensor: Tensor, producer: Cluster) -> str:
        """Why an operator can't take its operands from a cluster's registers, if it can't."""
        name = tensor.origin.operator
        if isinstance(tensor.op, Root) and not isinstance(tensor.op, Reduce):
            return f"{name} reads many elements for each result"
        for operand in tensor.inputs:
            reach = self.reaches[operand]
            for source in reach.sources:
                if source not in producer.members:
                    continue
                maker = source.origin.operator
                if not self.fuse and source.origin is not tensor.origin:
                    return "fusion is off"
                if tensor in self.late and source not in self.late:
                    return f"less goes through memory before {name} than after it"
                if isinstance(source.op, Materialize | Append | Recurrence):
                    return f"the result of {maker} is laid out in memory"
                if reach.same is None:
                    return f"{name} reads the result of {maker} in another order"
                if isinstance(tensor.op, Reduce):
                    if source.size != producer.size or (producer.rooted and producer.rows != _rows(tensor)):
                        return f"{name} reduces across the positions of {maker}"
                elif operand.size != tensor.size and producer.rows != (
                    _squeezed(tensor.shape),
                    _squeezed(operand.shape),
                ):
                    return f"{name} broadcasts the result of {maker}"
        return ""

    def clash(self, producer: Cluster, own: Cluster, tensor: Tensor) -> str:
        """Why two clusters can't be one kernel, if they can't."""
        if own.weight == 1 and own.root is None:
            return ""
        share_sweep = producer.sweep is not None and producer.sweep == own.sweep
        if producer.rooted and own.rooted and not share_sweep and not self.are_gate(producer, own):
            return "a kernel has one contraction, window or set of rows"
        per_row = own.rows and not producer.rooted and producer.size == tensor.size == math.prod(own.rows[1])
        return "" if producer.size == own.size or per_row else "the two have different sizes"

    def are_gate(self, a: Cluster, b: Cluster) -> bool:
        kind = gate_kind(a.root, self.capabilities)
        return kind is not None and kind == gate_kind(b.root, self.capabilities) and a.roots == b.roots == 1

    def excess(self, a: Cluster, b: Cluster, weight: int | None = None) -> str:
        root = a.root if a.rooted else b.root
        limit = _MAX_EPILOGUE_WEIGHT if root is not None and not isinstance(root.op, Reduce) else _MAX_WEIGHT
        if (weight or a.weight + b.weight) > limit:
            return f"a kernel takes at most {limit} operators"
        if root is not None and isinstance(root.op, Reduce) and self.capabilities.max_iterations:
            sweeps = 1 + sum(isinstance(tensor.op, Reduce) for tensor in a.members | b.members)
            if sweeps > most_sweeps(typical(root.op.terms(root.inputs[0].shape)), self.capabilities):
                return f"the device allows {self.capabilities.max_iterations:,} loop iterations"
        reads, writes = self.boundary(a, b)
        # A contraction's weights are packed, so they need a buffer of their own if something else reads them too.
        twice = sum(isinstance(x.op, Contraction) and self.shares_weights(x) for x in a.members | b.members)
        if len(reads) + len(writes) + twice > self.max_buffers:
            return f"the device binds at most {self.max_buffers} buffers to a kernel"
        return ""

    def shares_weights(self, root: Tensor) -> bool:
        lhs, rhs = root.inputs
        return len(self.readers.get(rhs, ())) > 1 or rhs in self.reaches[lhs].sources

    def boundary(self, a: Cluster, b: Cluster) -> tuple[set[Tensor], set[Tensor]]:
        """What the two would read and write as one kernel."""
        both = (a, b)
        reads = {tensor for tensor in a.reads | b.reads if self.home.get(tensor) not in both}
        writes = {
            tensor
            for tensor in a.writes | b.writes
            if tensor in self.results or any(self.home.get(reader) not in both for reader in self.readers[tensor])
        }
        return reads, writes

    def merge(self, kept: Cluster, gone: Cluster) -> Cluster:
        for producer in self.producers(gone.reads):
            producer.users.discard(gone)
            producer.users.add(kept)
        kept.reads, kept.writes = self.boundary(kept, gone)
        for tensor in gone.members | gone.inlined:
            self.home[tensor] = kept
        if gone.rooted and not kept.rooted:
            kept.root, kept.size = gone.root, gone.size
        kept.members |= gone.members
        kept.inlined |= gone.inlined
        kept.weight += gone.weight
        # A cluster that runs after either of the two must now run after all that both depend on.
        gained = gone.after & ~(kept.after | kept.bits) or gone.users
        kept.bits |= gone.bits
        kept.after = (kept.after | gone.after) & ~kept.bits
        kept.users = (kept.users | gone.users) - {kept, gone}
        pending = [kept] if gained else []
        while pending:
            earlier = pending.pop()
            for user in earlier.users:
                if (earlier.after | earlier.bits) & ~user.after:
                    user.after |= earlier.after | earlier.bits
                    pending.append(user)
        return kept

    def try_inlining(self, producer: Cluster) -> None:
        if producer.rooted or len(producer.users) != 1 or producer.writes & self.results:
            return
        (user,) = producer.users
        if any(isinstance(tensor.op, Materialize) for tensor in producer.members):
            return
        readers = {reader for tensor in producer.writes for reader in self.readers[tensor]} - producer.members
        if not self.fuse and len({tensor.origin for tensor in readers | producer.members}) > 1:
            return
        uses, price = Counter[Tensor](), cost(x.op for x in producer.members | producer.inlined)
        for reader in readers:
            for operand in reader.inputs:
                loads = sum(self.reaches[operand].sources[tensor] for tensor in producer.writes)
                if loads and isinstance(reader.op, Root) and not self.takes_prologue(reader, operand, producer, price):
                    return
                # Readers of one operand share its value.
                uses[operand] = loads
        copies = max(1, -(-uses.total() // len(producer.writes)))
        appends = user.root is not None and isinstance(user.root.op, Append)
        grows = not at_most(user.size, producer.size) and not appends
        if (copies > 1 or grows) and price > CHEAP + 2:
            return
        weight = producer.weight * copies
        if weight + len(user.inlined) > _MAX_INLINED_WEIGHT:
            return
        if not self.excess(producer, user, user.weight + weight):
            self.inline(producer, user, weight)

    def inline(self, producer: Cluster, user: Cluster, weight: int) -> None:
        producer.inlined |= producer.members
        producer.members, producer.weight = set(), weight
        self.merge(user, producer)

    def try_folding(self, norm: Cluster) -> None:
        """Folds the norm of a single row into the products that read it.

        Every team of invocations then computes the norm again, which costs less than a launch.
        """
        if norm.rows is None or len(norm.users) != 1 or len(norm.writes) != 1 or norm.writes & self.results:
            return
        (user,), (result,) = norm.users, norm.writes
        row = _streams(user.root)
        if row is None or row.size != row.shape[-1] or norm.rows != ((row.size,), ()) or result.size != row.size:
            return
        only_multiplied = all(_streams(reader) is row for reader in self.readers[result] - norm.members)
        sums = all(x.op.kind == "sum" for x in norm.members if isinstance(x.op, Reduce))
        cheap = row.size <= _FOLDED_ROW and not self.capabilities.max_iterations
        if only_multiplied and sums and cheap and self.reaches[row].same is result and not self.excess(user, norm):
            self.inline(norm, user, norm.weight)

    def takes_prologue(self, root: Tensor, operand: Tensor, producer: Cluster, price: int) -> bool:
        op, shapes = root.op, [each.shape for each in root.inputs]
        assert isinstance(op, Root)
        if isinstance(op, Reduce) or op.accesses[root.inputs.index(operand)] == "once":
            return True
        # An image with so few channels is loaded an element at a time anyway, so a cast on the way is cheap.
        gathers = isinstance(op, Contraction) and op.accesses[0] == "image" and at_most(shapes[0][-1], 7)
        if gathers and all(isinstance(tensor.op, Cast) for tensor in producer.members):
            return True
        if self.capabilities.kind == "gpu" and _stages_its_rows(root, operand):
            return price <= 2 * CHEAP
        return price <= CHEAP // 2 and at_most(root.size * op.terms(*shapes), _SMALL_ROOT - 1)

    def merge_products(self) -> None:
        """Joins the products of the same rows, as for queries, keys and values, if each alone would idle the device."""
        latest: dict[Tensor, Tensor] = {}
        for each in self.in_order():
            if (rows := _weighted(root := each.root)) is None or root is None:
                continue
            other = self.home[latest[rows]] if rows in latest else each
            if _streams(root) is None:
                if not has_matrix_units(self.capabilities) or not _is_one_matrix(root.inputs[1]) or each.roots > 1:
                    continue
                most = _MAX_SMALL_PRODUCTS if at_most(rows.size, _SOME_ROWS * rows.shape[-1]) else _MAX_PRODUCTS
                other = each if other.roots >= most else other
            if other is not each and _are_independent(other, each) and not self.excess(other, each):
                self.merge(other, each)
            latest[rows] = root

    def merge_siblings(self) -> None:
        """Joins elementwise groups that sweep the same tensor, so that it is loaded once."""
        latest: dict[Tensor, Tensor] = {}
        for each in self.in_order():
            if each.rooted:
                continue
            swept = {self.reaches[operand].same for member in each.members for operand in member.inputs}
            for source in sorted((t for t in each.reads if t in swept and t.size == each.size), key=lambda t: t.serial):
                other = self.home[latest[source]] if source in latest else each
                if other is not each and _are_independent(other, each) and not self.excess(other, each):
                    each = self.merge(other, each)
                latest[source] = next(iter(each.members))

    def merge_copies(self) -> None:
        """Leaves the copy of a view, such as a concatenation, to a norm that sweeps the same view."""
        norms: dict[Tensor, Tensor] = {}
        for each in self.in_order():
            for member in sorted(each.members, key=attrgetter("serial")) if each.rows else ():
                swept = (_behind_reshapes(x) for x in member.inputs if x.size == each.size)
                norms |= {view: member for view in swept if isinstance(view.op, VIEWS) and view not in norms}
        for each in self.in_order():
            copy, *others = each.members
            if (
                others
                or not isinstance(copy.op, Materialize)
                or (view := _behind_reshapes(copy.inputs[0])) not in norms
            ):
                continue
            norm = self.home[norms[view]]
            if norm is not each and _are_independent(norm, each) and not self.excess(norm, each):
                self.merge(norm, each)

    def merge_small(self) -> None:
        """Joins small independent groups of one kind, to save launches (horizontal fusion).

        Neither kind keeps an intermediate alive for longer: reductions of what one group wrote, as of partial sums, and
        elementwise work from inputs to results, as an optimizer has for each of a model's parameters.
        """
        latest: dict[object, Tensor] = {}
        for each in self.in_order():
            if not is_fixed(each.size) or each.size > _SMALL_KERNEL or (kind := self.kind_of(each)) is None:
                continue
            other = self.home[latest[kind]] if kind in latest else each
            if other is not each and _are_independent(other, each) and not self.excess(other, each):
                each = self.merge(other, each)
            latest[kind] = next(iter(each.members))

    def kind_of(self, each: Cluster) -> object:
        computed = [tensor for tensor in each.reads if tensor in self.home and typical(tensor.size) > 1]
        if each.rows is not None:
            swept = self.producers(tensor for tensor in computed if typical(tensor.size) == each.size)
            return (each.rows, swept[0]) if len(swept) == 1 else None
        shapes = {tensor.shape for tensor in each.members}
        are_plain = all(self.reaches[x].same is not None or x.size == 1 for y in each.members for x in y.inputs)
        is_update = not (each.rooted or computed) and each.writes <= self.results and are_plain
        return frozenset(shapes) if is_update else None

    def in_order(self, key: Callable[[Cluster], int] = attrgetter("bits")) -> list[Cluster]:
        """Depth first from the results, which keeps few tensors alive at a time."""
        order: list[Cluster] = []
        seen: set[Cluster] = set()
        stack = [(each, False) for each in reversed(sorted(self.producers(self.results), key=key))]
        while stack:
            each, ready = stack.pop()
            if ready:
                order.append(each)
            elif each not in seen:
                seen.add(each)
                stack.append((each, True))
                # The producer with the longest history goes first, so that the short branches wait in no buffer.
                producers = sorted(self.producers(each.reads), key=lambda producer: producer.after.bit_count())
                stack += [(producer, False) for producer in producers]
        return order
