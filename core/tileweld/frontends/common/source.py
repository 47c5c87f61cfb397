"""The interface between a front end and the model layer."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tileweld.graph.tensor import Shape

if TYPE_CHECKING:
    from tileweld.frontends.common.graph import SourceGraph

#: By input. A size may be symbolic.
Shapes = Mapping[str, Shape]
#: The inputs that are built into a graph: arrays, or anything hashable. An integer that has a Dim may be symbolic,
#: and a short array with such integers is one of objects.
Values = Mapping[str, Any]
#: Arrays by name, on the host or on the device.
Feeds = Mapping[str, Any]
#: It ends the name of a stage's value that each run works out anew, such as a predicted length. That is an open size.
VARYING = " (of this run)"

#: The message of the check that a graph makes of an assumption. The model layer then repeats the run without any.
WRONG_ASSUMPTION = "A general variant assumed something of its inputs that doesn't hold"


class Liberties(NamedTuple):
    """What a graph with Dims may do for the sake of speed."""

    #: Assume what usually holds of its data, and check that.
    assumes: bool = True
    #: Write into these inputs, which the caller has no more use for.
    donated: frozenset[str] = frozenset()


#: Those of the graph that is being built.
liberties = ContextVar("liberties", default=Liberties())  # noqa: B039


@contextmanager
def taking(wanted: Liberties) -> Iterator[None]:
    token = liberties.set(wanted)
    try:
        yield
    finally:
        liberties.reset(token)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it."""

    name: str
    dtype: np.dtype
    #: A symbolic size is its name, or None if it has none. The shape is None if even the rank is open.
    shape: tuple[int | str | None, ...] | None


class Stage(Protocol):
    """A part of a model between graph breaks. It is hashable."""

    @property
    def breaks(self) -> Sequence[str]:
        """Why the run stops before it."""

    def build(self, shapes: Shapes, values: Values) -> SourceGraph: ...


class StageRunner(Protocol):
    def run(self, stage: Stage, arrays: Feeds, values: Values) -> tuple[dict[str, Any], Any]:
        """Runs a stage on the device. Gives its outputs as device arrays, and its graph's `findings`."""

    def note(self, step: object, breaks: Sequence[str]) -> None:
        """Tells of a step on the host, for `explain`."""


class Source(Protocol):
    """A model, read and checked. It pickles, and depends on no shape and no device."""

    @property
    def inputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def outputs(self) -> Mapping[str, TensorInfo]: ...

    @property
    def optional(self) -> Collection[str]:
        """The inputs that have a default."""

    @property
    def by_value(self) -> Collection[str]:
        """The inputs whose values decide a shape, and so are built into the graph."""

    @property
    def dims(self) -> Mapping[str, Any] | None:
        """Each input's shape, or an integer's value, in Dims. None if the format doesn't tell how sizes relate."""

    @property
    def has_breaks(self) -> bool:
        """Whether a run takes `run_stages`."""

    @property
    def in_float64(self) -> bool:
        """Whether the host computes, or gives back, float64 values. There is then no one graph to `build`."""

    def build(self, shapes: Shapes, values: Values) -> SourceGraph: ...

    def place_of(self, stage: Stage) -> Any:
        """What tells one of its stages from the others in any process, or None if nothing does."""

    def run_stages(self, feeds: Feeds, runner: StageRunner) -> dict[str, Any]:
        """Does the host's steps, and hands the stages between them to the runner."""
