"""What a session tells of its model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tileweld.frontends.onnx.types import numpy_type


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    #: A size is a number, a name, or None. A shape of unknown rank is empty.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def type_string(code: int) -> str:
    from onnx import TensorProto

    return f"tensor({TensorProto.DataType.Name(code).lower()})"


@dataclass(frozen=True)
class Description:
    """The program cache keeps it, so that a warm start parses no model."""

    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata
    #: By input, the axes that the options fix, with their sizes.
    fixed: dict[str, dict[int, int]]
    #: By input, ONNX's number for its type.
    codes: dict[str, int]

    @cached_property
    def output_names(self) -> list[str]:
        return [each.name for each in self.outputs]

    @cached_property
    def input_types(self) -> dict[str, np.dtype]:
        return {each.name: numpy_type(self.codes[each.name]) for each in (*self.inputs, *self.overridable)}
