"""Runs one part of a graph. Dynamo has one graph for all modules of a class, so each module's weights have their own
variants."""

import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tileweld import api
from tileweld.frontends.torch.arrays import to_array, to_tensor
from tileweld.frontends.torch.parts import Part
from tileweld.frontends.torch.routine import Routine
from tileweld.frontends.torch.weights import Frozen, Watched
from tileweld.model.dims import history_of
from tileweld.model.variants import Call, Variants

log = logging.getLogger("tileweld")

#: A weight that has changed before so many calls in a row is sent with each call, and no longer compiled in.
_RESTLESS = 8
#: Comparing so many bytes takes longer than many a model's run.
_SLOW_TO_COMPARE = 2**23
_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        log.warning("%s", message)


@dataclass
class _Bound:
    """A part with one module's weights."""

    routine: Routine
    variants: Variants
    watch: Frozen
    owners: list[weakref.ref[torch.Tensor]]
    #: For each weight that changed just before this was made: before how many calls in a row it has.
    streaks: Counter[int] = field(default_factory=Counter)


class Runner:
    __name__ = "part"

    def __init__(self, part: Part, options: api.Options, watch: type[Frozen]) -> None:
        self._part, self._options, self._watch = part, options, watch
        self._tensors = [info.name for info in part.tensors]
        self._numbers = [(info.name, at) for at, info in enumerate(part.numbers, len(part.tensors))]
        self._first_weight = len(part.tensors) + len(part.numbers)
        self._outputs = [(info.name, order) for info, order in zip(part.outputs, part.permutations, strict=True)]
        self._restless: set[int] = set()
        self._bound: dict[Hashable, _Bound] = {}
        self._lock = threading.Lock()
        # Dynamo makes a size symbolic in a function's second graph, when it has seen that size change.
        number = torch._guards.CompileContext.current_compile_id()
        self._is_recompiled = bool(number and number.frame_compile_id)

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        weights = self._steady(args)
        if (bound := self._bound.get(self._watch.key(weights))) is not None and bound.watch.holds(weights):
            bound.streaks.clear()
        else:
            bound = self._bind(args)
        arrays = dict(zip(self._tensors, map(to_array, args), strict=False))
        for at in self._restless:
            arrays[self._part.weights[at].name] = to_array(args[self._first_weight + at])
        # As arrays, floats are told apart by their bits, which is right for NaN and for -0.0 too.
        values = {name: args[at] if type(args[at]) is int else np.array(args[at]) for name, at in self._numbers}
        shapes = {name: array.shape for name, array in arrays.items()}
        results, _ = bound.variants.run(Call(bound.routine.build, shapes, values, arrays), to_host=True)
        return [_permuted(to_tensor(results[name]), order) for name, order in self._outputs]

    def _steady(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        weights = args[self._first_weight :]
        return [x for at, x in enumerate(weights) if at not in self._restless] if self._restless else weights

    def _bind(self, args: Sequence[Any]) -> _Bound:
        with self._lock:
            streaks = self._forget_stale(self._steady(args))
            if restless := {at for at, count in streaks.items() if count >= _RESTLESS}:
                self._restless = self._restless | restless
                self._bound.clear()
            weights = self._steady(args)
            watch, key = self._watch(weights), self._watch.key(weights)
            if isinstance(watch, Watched) and watch.compared_bytes > _SLOW_TO_COMPARE:
                warn_once(
                    "Each call compares the weights in full, since their memory is a mapped file's or has other "
                    'holders. If they won\'t change, pass options={"freeze": True}'
                )
            routine = self._routine(watch)
            forget = functools.partial(_forget, weakref.ref(self), key)
            owners = [weakref.ref(x, forget) for x in weights]
            history = history_of(routine)
            history.has_changed = self._is_recompiled
            variants = Variants(self._options.compile, self._options.select, history)
            self._bound[key] = bound = _Bound(routine, variants, watch, owners, streaks)
            return bound

    def _steady_places(self) -> list[int]:
        return [at for at in range(len(self._part.weights)) if at not in self._restless]

    def _forget_stale(self, weights: Sequence[torch.Tensor]) -> Counter[int]:
        """Drops what was compiled for this module's old weights, or for dead ones. Gives the module's new streaks."""
        places, streaks = self._steady_places(), Counter[int]()
        for key, old in list(self._bound.items()):
            alive = [(x, now) for owner, now in zip(old.owners, weights, strict=True) if (x := owner()) is not None]
            is_this_module = all(x is now for x, now in alive)
            if alive and is_this_module:
                streaks = Counter({places[at]: old.streaks[places[at]] + 1 for at in old.watch.changed(weights)})
            if (streaks and is_this_module) or len(alive) < len(weights):
                self._bound.pop(key, None)
        return streaks

    def _routine(self, watch: Frozen) -> Routine:
        part = self._part
        inputs = [*part.tensors, *part.numbers, *(part.weights[at] for at in self._restless)]
        names = (part.weights[at].name for at in self._steady_places())
        return Routine(
            inputs={info.name: info for info in inputs},
            by_value=[info.name for info in part.numbers],
            dims=part.dims,
            weights=dict(zip(names, watch.arrays, strict=True)),
            steps=part.steps,
            outputs={info.name: info for info in part.outputs},
        )


def _permuted(x: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """Detached, it is no view to autograd, as PyTorch's own result isn't."""
    return x if order is None else x.permute(order).detach()


def _forget(runner: weakref.ref[Runner], key: Hashable, _: object) -> None:
    """Dynamo's graph outlives a module. Its Programs go when the last of its parameters does."""
    known = {} if (alive := runner()) is None else alive._bound
    if (bound := known.get(key)) is not None and all(owner() is None for owner in reversed(bound.owners)):
        known.pop(key, None)
