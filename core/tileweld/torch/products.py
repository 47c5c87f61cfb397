"""The products in a record show where a model's layers and a loop's turns begin. So they decide most of its cuts."""

from typing import NamedTuple

from tileweld.torch.recipes import Recipe
from tileweld.torch.storage import Value

#: In operators: a stretch of products that is worth cutting out.
_LONG = 96
#: In products: a chunk of a model has at least so many, and ends at the next that is like its first, or at the most.
_LEAST_IN_A_CHUNK, _MOST_IN_A_CHUNK = 10, 16


class Cut(NamedTuple):
    #: Where in the record a loop's turn began, if its weights have come round again.
    turn: int = 0
    #: Whether it only ends a chunk, and the model goes on.
    goes_on: bool = False


class Products:
    """An embedding counts as one that has weights and no other operand."""

    def __init__(self, is_midway: bool = False) -> None:
        """`is_midway` if earlier chunks of the same model have run."""
        self._is_midway = is_midway
        #: Where each matrix of weights was used, and by what.
        self.uses: list[tuple[int, Recipe, Value]] = []
        #: The same for the other operands, by their slots.
        self.operands: list[tuple[int, Recipe, int | None]] = []
        #: While there are fewer operands, no cut comes before weights that are new to the record and have no role.
        #: It is 0 once the stretch has ended, and a cut then comes before any product.
        self.calm = _LEAST_IN_A_CHUNK

    @property
    def first_weights(self) -> Value | None:
        return self.uses[0][2] if self.uses else None

    @property
    def latest(self) -> int:
        """Its place in the record."""
        return max((each[-1][0] for each in (self.uses, self.operands) if each), default=0)

    def add(self, at: int, recipe: Recipe, weights: Value, operand: Value | None) -> None:
        if weights.data is not None:
            self.uses.append((at, recipe, weights))
            self.calm = 0 if weights.role == "last" else self.calm
        if operand is not None:
            self.operands.append((at, recipe, operand.slot))

    def cut_before(self, recipe: Recipe, weights: Value, operand: Value | None) -> Cut | None:
        for at, earlier, used in self.uses if weights.slot is not None else ():
            if used is weights and earlier.form.step.kind == recipe.form.step.kind:
                return Cut(turn=at)
        if not self.calm:
            return Cut()
        if operand is None or not self.operands:
            return None
        least = _LEAST_IN_A_CHUNK if recipe is self.operands[0][1] else _MOST_IN_A_CHUNK
        if weights.role == "first" or (len(self.operands) >= least and not self._has_read(operand)):
            weights.role = weights.role or "first"
            return Cut(goes_on=True)
        return None

    def _has_read(self, operand: Value) -> bool:
        """An operand is stored in any case, so a cut before its first product costs no kernel."""
        return operand.slot is not None and any(slot == operand.slot for _, _, slot in reversed(self.operands))

    def ends(self, cut: Cut) -> set[int]:
        """The places before and after each long stretch."""
        uses, ends = self.uses, set[int]()
        if cut.goes_on and self._is_midway:
            return ends
        before, within = ([use for use in uses if (use[0] >= cut.turn) == is_within] for is_within in (False, True))
        for stretch in filter(None, (before, within)):
            (first, _, _), (last, _, last_weights) = stretch[0], stretch[-1]
            if not (cut.goes_on or self._is_midway or last - first >= _LONG):
                continue
            if not (self._is_midway and first == uses[0][0]):
                ends.add(first)
            if not cut.goes_on:
                ends.add(last + 1)
                last_weights.role = "last"
        return ends
