"""What a plugin's ONNX converter is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tileweld.graph import Graph
    from tileweld.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One node of a model. A converter computes its outputs from `inputs` with Tileweld's operators."""

    op_type: str
    name: str
    #: The version that the model imports of the node's domain.
    opset: int
    #: Numbers, strings, NumPy arrays, and tuples of those.
    attributes: Mapping[str, Any]
    #: None stands for an optional input that was left out. int64 comes as int32.
    inputs: tuple[Tensor | None, ...]
    #: For making constants.
    graph: Graph
    #: For each input, its value in the model's type if that is known when compiling, or else None. Don't change them.
    constants: tuple[Any, ...] = ()
