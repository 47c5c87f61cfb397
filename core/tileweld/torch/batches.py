"""Runs what was recorded, a stretch at a time. One that the device refuses is halved, down to a single operator."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from weakref import ref

from tileweld.errors import DeviceError, LimitError
from tileweld.torch import failures, host, interrupts, structures
from tileweld.torch.recipes import Recipe
from tileweld.torch.settings import OutOfMemory, settings
from tileweld.torch.storage import Value, is_unshared
from tileweld.torch.structures import Pass, Structure, structure_of

#: A recipe, with the slots that it reads and then those that it makes.
Entry = tuple[Recipe, list[int]]
_forms, _sizes, _scalars = (attrgetter(name) for name in ("form", "sizes", "scalars"))


class _Stretch:
    """What follows from its entries alone."""

    def __init__(self, recipes: tuple[Recipe, ...], wires: tuple[int, ...]) -> None:
        self.recipes = recipes
        #: By a value's number, its slot, and the other way round.
        self.slots = [*dict.fromkeys(wires)]
        self.numbers = dict(zip(self.slots, itertools.count()))
        self._forms, self._wires = tuple(map(_forms, recipes)), tuple(map(self.numbers.__getitem__, wires))
        self.sizes, self.scalars = ([*itertools.chain.from_iterable(map(each, recipes))] for each in (_sizes, _scalars))

    def structure(self, outputs: tuple[int, ...], kin: int = 0) -> Structure:
        return structure_of(self._forms, self._wires, outputs, kin)


_stretch_of = functools.lru_cache(128)(_Stretch)


class Batch:
    def __init__(
        self,
        entries: list[Entry],
        made: list[ref[Value]],
        given: list[Value],
        lines: dict[int, str],
        is_update: bool,
        within: Pass,
    ) -> None:
        self._recipes, slots = zip(*entries, strict=True)
        self._wires = tuple(itertools.chain.from_iterable(slots))
        self._starts = [*itertools.accumulate(map(len, slots), initial=0)]
        self._lines, self._is_update, self._pass = lines, is_update, within
        #: In float16 a run may have to be repeated.
        self._overwrites = is_update and settings.precision != "float16"
        #: By slot: the inputs, and the results that are alive or that a later stretch reads.
        self._values = {slot: value for slot, weak in enumerate(made) if (value := weak()) is not None}
        self._alive = {*self._values}
        self._values.update(zip(itertools.count(-1, -1), given))
        self._done = 0

    def free_slots(self) -> None:
        for value in self._values.values():
            value.slot = None

    def run(self, first: int, end: int) -> None:
        stretch = _stretch_of(self._recipes[first:end], self._wires[self._starts[first] : self._starts[end]])
        slots, values, later = stretch.slots, self._values, {*self._wires[self._starts[end] :]}
        wanted = sorted(stretch.numbers.keys() & (self._alive | later))
        structure = stretch.structure(tuple([stretch.numbers[slot] for slot in wanted if self._is_to_come(slot)]))
        kin, counts = self._pass.kin_of(structure, [values[slots[number]].layout for number in structure.inputs])
        structure = stretch.structure(structure.outputs, kin) if kin else structure
        errors = {number: error for number in structure.inputs if (error := values[slots[number]].error)}
        if errors:
            structure.spread(errors)
            for number in errors.keys() & structure.outputs:
                self._result(structure, stretch, number).error = errors[number]
            structure = stretch.structure(tuple(number for number in structure.outputs if number not in errors))
        targets = structure.inputs if self._overwrites else structure.targets
        donated = [n for n in targets if slots[n] not in later and is_unshared(values, slots[n])]
        del values  # It would keep alive what the halves drop.
        if structure.outputs and not self._ran(structure, stretch, first, donated, counts):
            middle = (first + end) // 2
            self.run(first, middle)
            self.run(middle, end)
        self._done = end
        # What no later stretch reads can go.
        self._values = {slot: self._values[slot] for slot in self._values.keys() & later}

    def _is_to_come(self, slot: int) -> bool:
        value = self._values.get(slot)
        return slot >= 0 and (value is None or (value.data is None and value.error is None))

    def _result(self, structure: Structure, stretch: _Stretch, number: int) -> Value:
        if (slot := stretch.slots[number]) not in self._values:
            at, node = next((at, node) for at, node in reversed(structure.nodes.items()) if number in node.makes)
            layouts = [result.layout for result in stretch.recipes[at].results if result.nbytes]
            self._values[slot] = Value(layouts[node.makes.index(number)])
        return self._values[slot]

    def _ran(self, structure: Structure, stretch: _Stretch, first: int, donated: list[int], counts: bool) -> bool:
        """False if its halves must run apart: it doesn't compile whole, or there is no memory for it."""
        recipes, slots = stretch.recipes, stretch.slots
        inputs = {number: self._values[slots[number]] for number in structure.inputs}
        results = {number: self._result(structure, stretch, number) for number in structure.outputs}
        if structure.is_refused and len(recipes) > 1:
            return False
        if self._is_update:
            structure.expect_floats_to_change(stretch.scalars)

        def attempt() -> None:
            with interrupts.overwriting([*map(inputs.__getitem__, donated)]) if self._overwrites else nullcontext():
                given = [value.data for value in inputs.values()]
                arrays = structure.run(given, stretch.sizes, stretch.scalars, donated, self._overwrites, counts)
                for value, array in zip(results.values(), arrays, strict=True):
                    value.data = array
                lines = {at - first: line for at, line in self._lines.items()}
                failures.note(arrays, inputs | results, structure.spread, lines)

        try:
            _with_room(attempt)
        except Exception as error:  # Whatever it is, it must end up with one operator, or no later one could run.
            structure.is_refused = not isinstance(error, LimitError | DeviceError | MemoryError)
            if len(structure.nodes) > 1:
                return False
            ((at, node),) = structure.nodes.items()
            _run_alone(recipes[at], [inputs[number] for number in node.reads], [*map(results.get, node.makes)], error)
        return True

    def hand_back(self, add: Callable[[Recipe, list[Value], list[Value]], None]) -> None:
        """Has all that hasn't run recorded again."""
        self.free_slots()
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
                    add(recipe, inputs, results)


def _with_room(attempt: Callable[[], None]) -> None:
    """Other Programs' memory goes first, if the device has none left."""
    try:
        return attempt()
    except DeviceError:
        structures.forget_all()
    return attempt()


def _run_alone(recipe: Recipe, inputs: Sequence[Value], results: Sequence[Value | None], cause: Exception) -> None:
    """For an operator that the device has failed on. What goes wrong is raised when a result is used."""
    try:
        if isinstance(cause, DeviceError | MemoryError) or "bytes" in str(cause):
            raise OutOfMemory(f"{recipe.form.step.kind} failed on {settings.device}: {cause}")
        host.repeat(recipe, inputs, results, str(cause))
    except Exception as error:
        failures.untold.append(error)
        for value in filter(None, results):
            value.error = error.with_traceback(None)
