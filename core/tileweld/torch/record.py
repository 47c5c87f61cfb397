"""Operators are recorded, and run when the host needs a value. Where the record is cut decides what compiles once.

| cut | so that |
|---|---|
| before a matrix of weights is used as it was before | a loop's turns are alike |
| round a long stretch of products | a model is alike whatever comes before and after it |
| before a parameter that is yet to be computed is used | casting a model, or updating it, is no part of its step |
| after many operators with no weights | no record grows without end |
"""

import itertools
import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any
from weakref import ref

import torch

from tileweld.errors import DeviceError, GraphError, LimitError
from tileweld.torch import failures, host, structures
from tileweld.torch.programs import held
from tileweld.torch.recipes import Recipe, on_meta, recipe_of
from tileweld.torch.settings import Lacking, OutOfMemory, settings
from tileweld.torch.storage import DEVICE, Value, new_tensor
from tileweld.torch.structures import Structure, structure_of

#: In operators: a stretch of products that is worth cutting out, and the most with no weights.
_LONG, _MOST_WITHOUT_WEIGHTS = 96, 512
_MOST = 16384
_forms, _sizes, _scalars = (attrgetter(name) for name in ("form", "sizes", "scalars"))


class Record:
    """Hold the lock round every call."""

    def __init__(self) -> None:
        #: The most bytes that arrays have held after a run.
        self.peak = 0
        self._clear()

    def _clear(self) -> None:
        self._recipes: list[Recipe] = []
        #: For each recipe in turn, the slots that it reads and then those that it makes, and where each one's start.
        self._wires: list[int] = []
        self._starts: list[int] = []
        #: By slot, from 0: the results. One that is dead when the record runs needs no memory.
        self._made: list[ref[Value]] = []
        #: By slot, from -1 down.
        self._given: list[Value] = []
        #: Where each matrix of weights was used, and by which kind of operator.
        self._weights: dict[tuple[str, Value], int] = {}
        self._lines: dict[int, str] = {}
        self._limit = _MOST_WITHOUT_WEIGHTS

    def call(self, recipe: Recipe, values: Sequence[Value]) -> list[torch.Tensor]:
        results = [Value(result[0]) for result in recipe.results]
        self.add(recipe, values, results)
        return [new_tensor(value, *result[1:]) for value, result in zip(results, recipe.results, strict=False)]

    def add(self, recipe: Recipe, values: Sequence[Value], results: Sequence[Value]) -> None:
        if len(self._recipes) >= self._limit:
            self._cut_for_length(recipe)
        if recipe.weights is not None:
            self._meet(recipe.form.step.kind, values[recipe.weights])
        slots = [self._admit(value) if value.slot is None else value.slot for value in values]
        if recipe.checks:
            self._lines[len(self._recipes)] = _users_line()
        for value, order in zip(results, recipe.form.orders, strict=False):
            if order is not None:
                self._made.append(ref(value))
                value.slot = len(self._made) - 1
                slots.append(value.slot)
        self._starts.append(len(self._wires))
        self._wires += slots
        self._recipes.append(recipe)

    def _admit(self, value: Value) -> int:
        failures.raise_if_failed(value)
        if value.data is None:  # Nothing has written it.
            call = torch.ops.aten.full.default, (value.layout.shape, 0), {"dtype": value.layout.dtype, "device": DEVICE}
            self._limit += 1  # Its reader's other operands have their slots already.
            self.add(recipe_of(*call, on_meta(*call)), (), [value])
        else:
            self._given.append(value)
            value.slot = -len(self._given)
        assert value.slot is not None
        return value.slot

    def _cut_for_length(self, recipe: Recipe) -> None:
        """A loop's turns are alike if each record starts at the same place in one."""
        if recipe.form is self._recipes[0].form or len(self._recipes) >= self._limit + _MOST_WITHOUT_WEIGHTS:
            self.flush()

    def _meet(self, kind: str, weights: Value) -> None:
        if weights.data is None:
            return
        if (earlier := self._weights.get((kind, weights))) is not None:
            self.flush(earlier)
        elif self._weights and next(reversed(self._weights))[1].role == "last":
            self.flush()
        self._weights[kind, weights] = len(self._recipes)
        self._limit = min(len(self._recipes) + _MOST_WITHOUT_WEIGHTS, _MOST)

    def flush(self, turn: int = 0) -> None:
        """Runs all that is recorded. `turn` is where a loop's turn began."""
        if not self._recipes:
            return
        cuts = {0, len(self._recipes)}
        for is_later in (False, True):
            places = [(at, weights) for (_, weights), at in self._weights.items() if (at >= turn) == is_later]
            if places and places[-1][0] - places[0][0] >= _LONG:
                cuts |= {places[0][0], places[-1][0] + 1}
                places[-1][1].role = "last"
        batch = _Batch(self._recipes, self._wires, self._starts, self._made, self._given, self._lines)
        self._clear()
        try:
            for first, end in itertools.pairwise(sorted(cuts)):
                batch.run(first, end)
        except BaseException:
            batch.run_the_rest_later(self)
            raise
        finally:
            self.peak = max(self.peak, sum(held.values()))


class _Batch:
    """A record that is being run."""

    def __init__(
        self,
        recipes: list[Recipe],
        wires: list[int],
        starts: list[int],
        made: list[ref[Value]],
        given: list[Value],
        lines: dict[int, str],
    ) -> None:
        self._recipes, self._wires, self._starts, self._lines = recipes, wires, [*starts, len(wires)], lines
        #: By slot: the inputs, and the results that are alive or that a later stretch reads.
        self._values = {slot: value for slot, weak in enumerate(made) if (value := weak()) is not None}
        self._alive = {*self._values}
        self._values.update(zip(itertools.count(-1, -1), given))
        self._done = 0
        for value in self._values.values():
            value.slot = None

    def run(self, first: int, end: int) -> None:
        recipes, wires = self._recipes[first:end], self._wires[self._starts[first] : self._starts[end]]
        slots = [*dict.fromkeys(wires)]
        numbers = dict(zip(slots, itertools.count()))
        wanted = self._alive.union(self._wires[self._starts[end] :]).intersection(slots)
        outputs = [slot for slot in sorted(wanted) if self._is_to_come(slot)]
        shape = tuple(map(_forms, recipes)), tuple(map(numbers.__getitem__, wires))
        structure = structure_of(*shape, tuple(map(numbers.__getitem__, outputs)))
        errors = {number: error for number in structure.inputs if (error := self._values[slots[number]].error)}
        if errors:
            structure.spread(errors)
            for number in errors.keys() & structure.outputs:
                self._result(structure, recipes, number, slots).error = errors[number]
            structure = structure_of(*shape, tuple(number for number in structure.outputs if number not in errors))
        if structure.outputs and not self._ran(structure, recipes, slots, first):
            middle = (first + end) // 2
            self.run(first, middle)
            self.run(middle, end)
        self._done = end
        # What no later stretch reads can go.
        later = {*self._wires[self._starts[end] :]}
        self._values = {slot: value for slot, value in self._values.items() if slot in later}

    def _is_to_come(self, slot: int) -> bool:
        value = self._values.get(slot)
        return slot >= 0 and (value is None or (value.data is None and value.error is None))

    def _result(self, structure: Structure, recipes: Sequence[Recipe], number: int, slots: Sequence[int]) -> Value:
        if (slot := slots[number]) not in self._values:
            at, node = next((at, node) for at, node in reversed(structure.nodes.items()) if number in node.makes)
            layouts = [result.layout for result in recipes[at].results if result.nbytes]
            self._values[slot] = Value(layouts[node.makes.index(number)])
        return self._values[slot]

    def _ran(self, structure: Structure, recipes: Sequence[Recipe], slots: Sequence[int], first: int) -> bool:
        """False if its halves must run apart: it doesn't compile whole, or there is no memory for it."""
        inputs = {number: self._values[slots[number]] for number in structure.inputs}
        results = {number: self._result(structure, recipes, number, slots) for number in structure.outputs}
        sizes, scalars = ([*itertools.chain.from_iterable(map(each, recipes))] for each in (_sizes, _scalars))
        if structure.is_refused and len(recipes) > 1:
            return False
        try:
            arrays = _with_room(structure, [value.data for value in inputs.values()], sizes, scalars)
        except (GraphError, LimitError, DeviceError) as error:
            structure.is_refused = isinstance(error, GraphError)
            if len(structure.nodes) > 1:
                return False
            ((at, node),) = structure.nodes.items()
            _run_alone(recipes[at], [inputs[number] for number in node.reads], [*map(results.get, node.makes)], error)
            return True
        for value, array in zip(results.values(), arrays, strict=True):
            value.data = array
        lines = {at - first: line for at, line in self._lines.items()}
        failures.note(arrays, inputs | results, structure.spread, lines)
        return True

    def run_the_rest_later(self, record: Record) -> None:
        """After Ctrl-C, say. Nothing that was recorded is lost."""
        for at in range(self._done, len(self._recipes)):
            recipe, slots = self._recipes[at], self._wires[self._starts[at] : self._starts[at + 1]]
            reads, made = slots[: recipe.form.counts[0]], iter(slots[recipe.form.counts[0] :])
            results = [
                self._values.setdefault(next(made), Value(each.layout)) if each.nbytes else Value(each.layout)
                for each in recipe.results
            ]
            if all(value.data is None and value.error is None for value in results):
                inputs = [self._values[slot] for slot in reads]
                if error := next((value.error for value in inputs if value.error), None):
                    for value in results:
                        value.error = error
                else:
                    record.add(recipe, inputs, results)


def _with_room(structure: Structure, *given: Any) -> list[Any]:
    """Other Programs' memory goes first, if the device has none left."""
    try:
        return structure.run(*given)
    except DeviceError:
        structures.forget_all()
    return structure.run(*given)


def _run_alone(recipe: Recipe, inputs: Sequence[Value], results: Sequence[Value | None], cause: Exception) -> None:
    """For an operator that the device has failed on. What goes wrong is raised when a result is used."""
    try:
        if isinstance(cause, DeviceError) or "bytes" in str(cause):
            raise OutOfMemory(f"{recipe.form.step.kind} failed on {settings.device}: {cause}")
        host.repeat(recipe, inputs, results, str(cause))
    except (RuntimeError, IndexError, ValueError, Lacking) as error:
        failures.untold.append(error)
        for value in filter(None, results):
            value.error = error.with_traceback(None)


def _users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "tileweld"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


record = Record()
