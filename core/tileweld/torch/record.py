"""Operators are recorded, and run when the host needs a value. Where the record is cut decides what compiles once.

| cut | so that |
|---|---|
| before a matrix of weights is used as it was before | a loop's turns are alike |
| round a long stretch of products | a model is alike whatever comes before and after it |
| after a dozen products, at one that is like the first | the device starts early, and layers are alike |
| before a parameter that is yet to be computed is used | casting a model, or updating it, is no part of its step |
| after many operators with no weights | no record grows without end |
| after large uploads | it keeps few inputs alive that the program has dropped |
| round a backward pass, and round an optimizer's step (`phases.py`) | training steps are alike |
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch

from tileweld.torch import failures
from tileweld.torch.batches import Batch, Entry
from tileweld.torch.opaque import opaque
from tileweld.torch.products import Cut, Products
from tileweld.torch.programs import held
from tileweld.torch.recipes import Recipe, on_meta, recipe_of
from tileweld.torch.settings import counts
from tileweld.torch.storage import DEVICE, Value
from tileweld.torch.structures import Pass

#: In operators.
_MOST_WITHOUT_WEIGHTS, _MOST = 512, 16384
#: In bytes, since the record began.
_MOST_UPLOADED = 2**26
_AT_THE_END = Cut()


class Record:
    """Hold the lock round every call. `record.h` does the work of `add` wherever that has nothing to decide."""

    def __init__(self) -> None:
        #: The most bytes that arrays have held after a run.
        self.peak = 0
        #: Whether an optimizer is at work. Floats are then inputs even before they change, as a learning rate will.
        self.is_updating = False
        #: Whether `torch.compile` has run a graph since the latest product was recorded.
        self.follows_compiled = False
        #: Each is called once, when all that is recorded has run, in the thread whose turn it is.
        self.after_flush: list[Callable[[], object]] = []
        self._pass = Pass()
        self._clear()

    def _clear(self, is_midway: bool = False) -> None:
        #: Each run starts another list.
        self.entries: list[Entry] = []
        #: By slot, from 0: the results. One that is dead when the record runs needs no memory.
        self._made: list[ref[Value]] = []
        #: By slot, from -1 down.
        self.given: list[Value] = []
        self._products = Products(is_midway)
        self._lines: dict[int, str] = {}
        #: Once there are so many entries, or so many bytes have been uploaded, it may be time for a cut.
        self._limit, self._upload_limit = _MOST_WITHOUT_WEIGHTS, -1

    @opaque
    def add(self, recipe: Recipe, values: Sequence[Value], results: Sequence[Value]) -> None:
        if len(self.entries) >= self._limit:
            self._cut_for_length(recipe)
        if (at := recipe.weights) is None:
            return self._append(recipe, values, results)
        product = recipe, values[at], values[at - 1] if at else None
        if (cut := self._products.cut_before(*product)) is not None:
            self.flush(cut)
        self._append(recipe, values, results)
        self._products.add(len(self.entries) - 1, *product)
        self.follows_compiled = False

    def _append(self, recipe: Recipe, values: Sequence[Value], results: Sequence[Value]) -> None:
        """One append commits it, so Ctrl-C leaves no half of an entry."""
        slots, made = [self._admit(value) if value.slot is None else value.slot for value in values], self._made
        if recipe.checks:
            self._lines[len(self.entries)] = _users_line()
        for value in results:
            if value.layout.nbytes:
                value.slot = slot = len(made)
                made.append(ref(value))
                slots.append(slot)
        self.entries.append((recipe, *slots))

    def _admit(self, value: Value) -> int:
        if value.error:
            failures.raise_if_failed(value)
        if value.data is None:  # Nothing has written it.
            call = torch.ops.aten.full.default, (value.layout.shape, 0), {"dtype": value.layout.dtype, "device": DEVICE}
            self._append(recipe_of(*call, on_meta(*call)), (), [value])
        else:
            if not self.given:
                self._upload_limit = counts.bytes_to_device + _MOST_UPLOADED
            elif counts.bytes_to_device > self._upload_limit:
                self._limit = -_MOST_WITHOUT_WEIGHTS  # The next operator cuts it, whatever that is.
            self.given.append(value)
            value.slot = -len(self.given)
        assert value.slot is not None
        return value.slot

    def _cut_for_length(self, recipe: Recipe) -> None:
        """A loop's turns are alike if each record starts at the same place in one."""
        if self._limit > 0 and self.is_updating:
            self._limit = _MOST  # Whole, an update is one kernel for each parameter.
        elif self._limit > 0:
            self._limit = min(self._products.latest + _MOST_WITHOUT_WEIGHTS, _MOST)
        beyond = len(self.entries) - self._limit
        if beyond >= _MOST_WITHOUT_WEIGHTS or (beyond >= 0 and recipe.form is self.entries[0][0].form):
            self.flush()

    def end_stretch(self) -> None:
        """Has the next product cut it, as if the host had read a value here."""
        if self._products.uses:
            self._products.calm = 0

    def flush(self, cut: Cut = _AT_THE_END) -> None:
        """Runs all that is recorded."""
        if not self.entries:
            return
        ends = sorted({0, *self._products.ends(cut), len(self.entries)})
        self._pass.begin_chunk(self._products.first_weights)
        batch = Batch(self.entries, self._made, self.given, self._lines, self.is_updating, self._pass)
        try:
            self._clear(is_midway=cut.goes_on)
            batch.free_slots()
            for first, end in itertools.pairwise(ends):
                batch.run(first, end)
        except BaseException:  # Such as Ctrl-C. Nothing that was recorded is lost.
            self._clear()
            batch.hand_back(self.add)
            raise
        finally:
            if not cut.goes_on:
                self._pass.end()
            self.peak = max(self.peak, sum(held.values()))
        if self.after_flush:
            waiting, self.after_flush = self.after_flush, []
            for function in waiting:
                function()


def _users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "tileweld"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


record = Record()
