"""The interface between a front end and the model layer."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tileweld.dtypes import INT32, carrier
from tileweld.errors import GraphError, ModelError
from tileweld.graph import Graph
from tileweld.graph.ops.call import apply
from tileweld.graph.primitives import Input
from tileweld.graph.primitives.rules import WrongType
from tileweld.graph.tensor import RUN_STATE, Computation, Shape, Tensor

#: By input. A size may be symbolic.
Shapes = Mapping[str, Shape]
#: The inputs that are built into a graph: arrays, or anything hashable. An integer that has a Dim may be symbolic,
#: and a short array with such integers is one of objects.
Values = Mapping[str, Any]
#: Arrays by name, on the host or on the device.
Feeds = Mapping[str, Any]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it."""

    name: str
    dtype: np.dtype
    #: A symbolic size is its name, or None if it has none. The shape is None if even the rank is open.
    shape: tuple[int | str | None, ...] | None


class SourceGraph(Graph):
    """A graph whose inputs and outputs may have types that tensors lack."""

    def __init__(self) -> None:
        super().__init__()
        self.host_types: dict[str, np.dtype] = {}
        self.input_types: dict[str, np.dtype] = {}
        self.narrow_inputs = False
        #: What a stage found out as it was built, such as the results that are constants. Each run gets it back,
        #: with the values of any symbolic sizes that it has in tuples.
        self.findings: Any = None
        self._state: Tensor | None = None

    def computation(self) -> Computation:
        return replace(
            super().computation(),
            host_types=dict(self.host_types),
            input_types=dict(self.input_types),
            narrow_inputs=self.narrow_inputs,
        )

    def run_state(self) -> Tensor:
        if self._state is None:
            self._state = apply(Input(RUN_STATE, (2,), INT32), name=RUN_STATE)
        return self._state

    def typed_input(self, name: str, shape: Sequence[int], dtype: np.dtype) -> Tensor:
        if dtype.kind in "iu" and dtype != carrier(dtype):
            self.input_types[name] = dtype
        return self.input(name, shape, carrier(dtype))

    def typed_output(self, name: str, tensor: Tensor, dtype: np.dtype) -> None:
        self.output(name, tensor)
        if dtype != tensor.dtype:
            self.host_types[name] = dtype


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

    def run_stages(self, feeds: Feeds, runner: StageRunner) -> dict[str, Any]:
        """Does the host's steps, and hands the stages between them to the runner."""


@contextmanager
def building(shapes: Shapes) -> Iterator[None]:
    """A model's users can't change its operators, so what those refuse is told as the model's fault."""
    try:
        yield
    except WrongType as error:
        raise ModelError(f"{error.fault}. Export the model with a Cast before it") from None
    except GraphError as error:
        raise ModelError(f"The model doesn't work with inputs of shapes {dict(shapes)}. {error}") from None
