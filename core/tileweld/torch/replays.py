"""Working out what a call records takes far longer than recording it. So later calls only record the same again.

That holds for calls with the same shapes, strides and numbers, if the first did nothing but record. `dispatch.py`
replays the operators that it spells out, and `replays.h`, where the extension has been built, replays any.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tileweld.torch import host
from tileweld.torch.batches import Entry, slots_of
from tileweld.torch.opaque import opaque
from tileweld.torch.recipes import Recipe
from tileweld.torch.record import record
from tileweld.torch.settings import counts
from tileweld.torch.storage import Layout, Value, cell_of, is_ours, maker


class _Entry(NamedTuple):
    """Values are numbered from the call's own, then the blank ones, and then as they are made."""

    recipe: Recipe
    reads: list[int]
    makes: list[Layout]
    #: Those that nothing needs afterwards. If the record is cut, they are no results of it.
    drops: list[int]


class Replay(NamedTuple):
    entries: Sequence[_Entry]
    blanks: Sequence[Layout]
    #: The values that were wanted of the call.
    picked: Sequence[int]

    @opaque
    def __call__(self, given: Sequence[Value]) -> list[Value]:
        """It takes the values of a call's tensors that have elements."""
        values: list[Any] = [*given, *map(Value, self.blanks)]
        for recipe, reads, makes, drops in self.entries:
            record.add(recipe, [values[number] for number in reads], made := [*map(Value, makes)])
            values += made
            for number in drops:
                values[number] = None
        return [values[number] for number in self.picked]


def _is_blank(value: Value) -> bool:
    return value.data is None and value.slot is None and value.error is None


class Observation:
    """Begin it just before a call, and hold the lock throughout."""

    @opaque
    def __init__(self, given: Sequence[Value]) -> None:
        self._given, self._entries, self._first = given, record.entries, len(record.entries)
        self._before = self._side_effects()

    def _side_effects(self) -> tuple[Any, ...]:
        """A read of a blank value is one too, since it records the zeros."""
        return host.reads.count, counts.bytes_to_device, [*map(_is_blank, self._given)]

    @opaque
    def replay(self, wanted: Sequence[Value]) -> Replay | None:
        """For later calls whose values are equal to each other where this one's were."""
        if record.entries is not self._entries or self._side_effects() != self._before:
            return None
        try:
            return _replay_of(self._entries[self._first :], self._given, wanted)
        except KeyError:  # A value is neither given nor made, such as the key of random numbers.
            return None


def _replay_of(recorded: Sequence[Entry], given: Sequence[Value], wanted: Sequence[Value]) -> Replay:
    blanks = [value for value in dict.fromkeys(wanted) if _is_blank(value) and value not in given]
    known = {value: at for at, value in reversed([*enumerate((*given, *blanks))])}
    numbers: dict[Any, int] = {value.slot: at for value, at in known.items() if value.slot is not None}
    entries, count = [], itertools.count(len(given) + len(blanks))
    for recorded_entry in recorded:
        recipe, (slots, makes) = recorded_entry[0], slots_of(recorded_entry)
        reads, made = [numbers[slot] for slot in slots], iter(makes)
        for each, number in zip(recipe.results, count, strict=False):
            if each.nbytes:
                numbers[next(made)] = number
        entries.append(_Entry(recipe, reads, [each.layout for each in recipe.results], []))
    picked = [known[value] if value in known else numbers[value.slot] for value in wanted]
    needed = {*picked}
    for entry in reversed(entries):
        entry.drops.extend({*entry.reads} - needed)
        needed.update(entry.reads)
    return Replay(entries, [value.layout for value in blanks], picked)


class Spelling(NamedTuple):
    """A replay, with what makes tensors of its values."""

    replay: Replay
    #: The call's tensors that get another value, as a batch norm's running mean does.
    writes: list[int]
    #: For each result, None or the maker of its tensor.
    makers: list[Any]
    #: `list` or `tuple`, or None for a single result.
    container: Any

    def serves(self, given: Sequence[Value]) -> bool:
        """Writes to two views of one storage would undo each other."""
        return not self.writes or _are_distinct(given)

    def __call__(self, tensors: Sequence[Tensor], given: list[Value]) -> Any:
        values = iter(self.replay(given))
        for at in self.writes:
            cell_of(tensors[at]).value = next(values)
        results = [make and make(next(values)) for make in self.makers]
        return results[0] if self.container is None else self.container(results)


def observed(
    spell: Callable[[], Any], tensors: Sequence[Tensor], given: Sequence[Value]
) -> tuple[Any, Spelling | None]:
    """Runs a spelling, and gives its result and any way to repeat it. `given` has the values of those tensors."""
    observation = Observation(given)
    result = spell()
    container = type(result) if isinstance(result, list | tuple) else None
    results = result if container else [result]
    made = [x for x in results if x is not None]
    if not (_are_distinct(given) and all(map(_is_plain, made))):
        return result, None
    writes = [at for at, x in enumerate(tensors) if cell_of(x).value is not given[at]]
    replay = observation.replay([cell_of(x).value for x in (*map(tensors.__getitem__, writes), *made)])
    makers = [None if x is None else maker(x.untyped_storage().nbytes(), x.dtype, x.shape, x.stride()) for x in results]
    return result, replay and Spelling(replay, writes, makers, container)


def _is_plain(x: Any) -> bool:
    return is_ours(x) and not (x.storage_offset() or x.is_conj() or x.is_neg())


def _are_distinct(given: Sequence[Value]) -> bool:
    return len({*given}) == len(given)
