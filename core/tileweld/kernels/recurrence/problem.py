"""What all of a recurrence's kernels read and write, and which launch does what."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, ravel, unravel
from tileweld.blueprint.sampler import Sampler
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import FLOAT32
from tileweld.fusion.body import Body, BodyStep
from tileweld.graph.primitives import Recurrence
from tileweld.graph.primitives.recurrence import Leaf, Phase
from tileweld.kernels.evaluate import Evaluator, Tensors
from tileweld.kernels.place import Place


def root_of(body: Body) -> tuple[BodyStep, Recurrence]:
    assert body.root is not None and isinstance(body.root.op, Recurrence)
    return body.root, body.root.op


class Kernel:
    """A unit is an index, which may span `lanes` of them."""

    def __init__(self, k: Writer, body: Body, lanes: int) -> None:
        self.k, self.lanes, (self.root, self.op) = k, lanes, root_of(body)
        self.tensors = Tensors(k, body)
        written = self.tensors.writes[self.root].buffer
        k.buffers[written.slot] = replace(written, access="update")
        self.history = Sampler(k, k.buffers[written.slot], FLOAT32)
        self.launch = k.buffer("launch", "read")
        self.rows = self.root.shape[2]

    def shape_of(self, phase: Phase) -> tuple[int, ...]:
        """Its gates, its units and its depth."""
        return self.root.inputs[phase.weights].shape[1:]

    def launched(self, start: Callable[[Phase], None], advance: Callable[[Phase, Index], None]) -> None:
        """Does the part that this launch's number asks for. A recording may have more launches than a run needs."""
        k, phases = self.k, self.op.phases
        number = k.read(self.launch, ir.I32, Index()) - 1
        with k.when(number < 0):
            for phase in phases:
                start(phase)
        count = self.op.steps * len(phases)
        with k.when((number >= 0) & (number < k.size(count))):
            step, current = unravel(k.index(number, 0, count - 1), (self.op.steps, len(phases)))
            for at, phase in enumerate(phases):
                with k.when(k.inside(current - at, 1)):
                    advance(phase, step)

    def _position(self, time: Index, side: Index, row: Index, state: int, unit: Index) -> Index:
        return ravel((time, side, row, unit + self.op.start_of(state)), self.root.shape)

    def state(self, phase: Phase, state: int, step: Index, side: Index, row: Index, unit: Index, lanes: int) -> Expr:
        """As the phase finds it."""
        earlier = self.op.phases[: self.op.phases.index(phase)]
        is_new = any(state in dict(each.updates) for each in earlier)
        return self.history.load(self._position(step + int(is_new), side, row, state, unit), lanes)

    def operand(self, number: int, coordinates: Sequence[Index], lanes: int) -> Expr:
        step = self.root.inputs[number]
        coordinates = [Index() if extent == 1 else at for at, extent in zip(coordinates, step.shape, strict=True)]
        return Evaluator(self.tensors, lanes).at(step, Place(step.shape, coordinates))

    def start(self, phase: Phase, side: Index, row: Index, unit: Index) -> None:
        for state, _ in phase.updates:
            value = self.operand(state, (side, row, unit), self.lanes).widen(self.lanes)
            self.history.store(self._position(Index(), side, row, state, unit), self.lanes, value)

    def leaves(self, phase: Phase, step: Index, side: Index, row: Index, unit: Index) -> dict[Leaf, Expr]:
        """All but the sums."""
        found = {}
        for term in (term for term in phase.terms if isinstance(term, Leaf)):
            if term.kind == "state":
                found[term] = self.state(phase, term.number, step, side, row, unit, self.lanes)
            elif term.kind == "operand":
                found[term] = self.operand(term.number, (step, side, row, unit), self.lanes)
            elif term.kind == "constant":
                found[term] = self.k.constant(term.number, "f32")
        return found

    def finish(self, phase: Phase, at: Sequence[Index], leaves: dict[Leaf, Expr], sums: Sequence[Expr]) -> None:
        step, side, row, unit = at
        known = leaves | {Leaf("sum", gate): total for gate, total in enumerate(sums)}
        new = phase.evaluate(known.__getitem__, lambda f, *args: f.op.arithmetic(self.k, *args, dtype=f.dtype))
        for state, value in new.items():
            self.history.store(self._position(step + 1, side, row, state, unit), self.lanes, value.widen(self.lanes))
