"""Grows the groups. An operator joins those that compute its operands, where it needs them only at its own position.

A group of elementwise operators that just one other group reads may then be recomputed there.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from tileweld.blueprint.capabilities import Capabilities, most_sweeps
from tileweld.dtypes import is_float
from tileweld.fusion.deferral import CHEAP, cost
from tileweld.fusion.gates import gate_kind
from tileweld.fusion.reach import SOURCES, VIEWS, Reaches, behind, chooses_experts, is_stored_matrix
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
        return self.rows or streams(self.root)


def _squeezed(shape: Shape) -> Shape:
    return shape[next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape)) :]


def _rows(reduction: Tensor) -> tuple[Shape, Shape]:
    """A key that is equal for two reductions if they reduce the same rows."""
    return _squeezed(reduction.inputs[0].shape), _squeezed(reduction.shape)


def weighted(root: Tensor | None) -> Tensor | None:
    """The rows that a product takes through one matrix of weights."""
    if root is None or root.op != Matmul() or not is_float(root.dtype):
        return None
    rows, weights = root.inputs
    if weights.size != math.prod(weights.shape[-2:]):
        return None
    return rows if is_one_matrix(behind(weights, Concat | Permute | Reshape | Slice)) else None


def streams(root: Tensor | None) -> Tensor | None:
    """As `weighted`, but only if the rows are few. Such products of one tensor can share their invocations."""
    rows = weighted(root)
    return rows if rows is not None and is_fixed(rows.size) and rows.size <= _FEW_ROWS * rows.shape[-1] else None


def is_one_matrix(weights: Tensor) -> bool:
    """Stored or packed, and not joined from shards."""
    return isinstance(behind(weights, Permute | Reshape).op, Packed) or is_stored_matrix(weights)


def _stages_its_rows(root: Tensor, operand: Tensor) -> bool:
    """Whether short rows each meet a packed expert. A workgroup computes its row once, for all its columns."""
    if root.op != Matmul() or operand is not root.inputs[0] or not chooses_experts(weights := root.inputs[1]):
        return False
    is_packed = isinstance(behind(weights, Gather | Permute | Reshape).op, Packed)
    return is_packed and at_most(operand.shape[-2], 1) and at_most(operand.shape[-1], _SHORT_ROW)


class Grouper:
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

    def joined(self, earlier: Cluster, later: Cluster) -> Cluster:
        """Merges the two if neither waits for the other, and one kernel can take both. Gives the one with `later`."""
        are_independent = not (earlier.after & later.bits or later.after & earlier.bits)
        may_merge = earlier is not later and are_independent and not self.excess(earlier, later)
        return self.merge(earlier, later) if may_merge else later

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
        row = streams(user.root)
        if row is None or row.size != row.shape[-1] or norm.rows != ((row.size,), ()) or result.size != row.size:
            return
        only_multiplied = all(streams(reader) is row for reader in self.readers[result] - norm.members)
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
