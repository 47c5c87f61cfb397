"""Runs what was recorded, a stretch at a time. One that the device refuses is halved, down to a single operator."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import attrgetter, call
from typing import Any
from weakref import ref

from tileweld.errors import DeviceError, LimitError
from tileweld.torch import failures, host, interrupts, structures
from tileweld.torch.recipes import Recipe
from tileweld.torch.settings import OutOfMemory, settings
from tileweld.torch.storage import Value, unshared
from tileweld.torch.structures import Pass, Structure, structure_of

#: A recipe, then the slots that it reads, and then those that it makes.
Entry = tuple[Any, ...]
_forms, _sizes, _scalars = (attrgetter(name) for name in ("form", "sizes", "scalars"))
_NO_GUARD = nullcontext()


def slots_of(entry: Entry) -> tuple[Sequence[int], Sequence[int]]:
    """Those that it reads, and those that it makes."""
    end = 1 + entry[0].form.counts[0]
    return entry[1:end], entry[end:]


def _wires(entries: Sequence[Entry]) -> list[int]:
    return [slot for entry in entries for slot in entry[1:]]


class _Stretch:
    """What follows from its entries alone."""

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self.recipes: list[Recipe] = [entry[0] for entry in entries]
        #: By a value's number, its slot.
        self.slots = [*dict.fromkeys(wires := _wires(entries))]
        self.numbers = numbers = dict(zip(self.slots, itertools.count()))
        #: The slot and the number of each result.
        self.made = [(slot, numbers[slot]) for entry in entries for slot in slots_of(entry)[1]]
        self._forms, self._wires = tuple(map(_forms, self.recipes)), tuple(map(numbers.__getitem__, wires))
        self.sizes = [*itertools.chain.from_iterable(map(_sizes, self.recipes))]
        self.scalars = [*itertools.chain.from_iterable(map(_scalars, self.recipes))]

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
        self._entries, self._lines, self._is_update, self._pass = tuple(entries), lines, is_update, within
        #: In float16 a run may have to be repeated.
        self._overwrites = is_update and settings.precision != "float16"
        #: By slot: the inputs, and the results that are alive or that a later stretch reads. The others are None.
        self._values: list[Any] = [*map(call, made), *reversed(given)]
        self._done = 0

    def free_slots(self) -> None:
        for value in filter(None, self._values):
            value.slot = None

    def run(self, first: int, end: int) -> None:
        stretch, later = _stretch_of(self._entries[first:end]), {*_wires(self._entries[end:])}
        slots, values = stretch.slots, self._values
        wanted = [n for slot, n in stretch.made if (_is_to_come(values[slot]) if values[slot] else slot in later)]
        structure = stretch.structure(tuple(wanted))
        kin, counts = self._pass.kin_of(structure, [values[slots[number]].layout for number in structure.inputs])
        structure = stretch.structure(structure.outputs, kin) if kin else structure
        if errors := {number: error for number in structure.inputs if (error := values[slots[number]].error)}:
            structure.spread(errors)
            for number in errors.keys() & structure.outputs:
                self._result(structure, stretch, number).error = errors[number]
            structure = stretch.structure(tuple(number for number in structure.outputs if number not in errors))
        targets = structure.inputs if self._overwrites else structure.targets
        donated = unshared(values, [slots[number] for number in targets if slots[number] not in later])
        if structure.outputs and not self._ran(structure, stretch, first, donated, counts):
            middle = (first + end) // 2
            self.run(first, middle)
            self.run(middle, end)
        self._done = end
        for slot in slots:  # What no later stretch reads can go.
            if slot not in later:
                values[slot] = None

    def _result(self, structure: Structure, stretch: _Stretch, number: int) -> Value:
        if self._values[slot := stretch.slots[number]] is None:
            at, node = next((at, node) for at, node in reversed(structure.nodes.items()) if number in node.makes)
            layouts = [result.layout for result in stretch.recipes[at].results if result.nbytes]
            self._values[slot] = Value(layouts[node.makes.index(number)])
        return self._values[slot]

    def _ran(self, structure: Structure, stretch: _Stretch, first: int, donated: list[int], counts: bool) -> bool:
        """False if its halves must run apart: it doesn't compile whole, or there is no memory for it."""
        slots, values = stretch.slots, self._values
        if structure.is_refused and len(stretch.recipes) > 1:
            return False
        if self._is_update:
            structure.expect_floats_to_change(stretch.scalars)
        inputs = [values[slots[number]] for number in structure.inputs]
        results = [self._result(structure, stretch, number) for number in structure.outputs]

        def attempt() -> None:
            with interrupts.overwriting([values[slot] for slot in donated]) if self._overwrites else _NO_GUARD:
                given, spent = [value.data for value in inputs], [stretch.numbers[slot] for slot in donated]
                arrays = structure.run(given, stretch.sizes, stretch.scalars, spent, self._overwrites, counts)
                for value, array in zip(results, arrays, strict=True):
                    value.data = array
                lines = {at - first: line for at, line in self._lines.items()}
                failures.note(arrays, structure.ends, map(ref, inputs + results), structure.spread, lines)

        try:
            _with_room(attempt)
        except Exception as error:  # Whatever it is, it must end up with one operator, or no later one could run.
            structure.is_refused = not isinstance(error, LimitError | DeviceError | MemoryError)
            if len(structure.nodes) > 1:
                return False
            ((at, node),) = structure.nodes.items()
            made = [values[slots[n]] if n in structure.outputs else None for n in node.makes]
            _run_alone(stretch.recipes[at], [values[slots[n]] for n in node.reads], made, error)
        return True

    def hand_back(self, add: Callable[[Recipe, list[Value], list[Value]], None]) -> None:
        """Has all that hasn't run recorded again."""
        self.free_slots()
        for entry in self._entries[self._done :]:
            recipe, (reads, makes) = entry[0], slots_of(entry)
            results = [Value(each.layout) for each in recipe.results]
            for at, slot in zip((at for at, each in enumerate(recipe.results) if each.nbytes), makes, strict=True):
                results[at] = self._values[slot] = self._values[slot] or results[at]
            if all(map(_is_to_come, results)):
                inputs = [self._values[slot] for slot in reads]
                if error := next((value.error for value in inputs if value.error), None):
                    for value in results:
                        value.error = error
                else:
                    add(recipe, inputs, results)


def _is_to_come(value: Value) -> bool:
    return value.data is None and value.error is None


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
