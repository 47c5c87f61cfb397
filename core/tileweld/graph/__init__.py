"""What to compute: tensors, the primitives and public operators between them, and their meaning in NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tileweld.graph.graph import Graph

__all__ = ["Graph"]


def __getattr__(name: str) -> Any:
    """The runtime takes shapes and sizes from this package, and needs none of its operators."""
    if name != "Graph":
        raise AttributeError(f"module 'tileweld.graph' has no attribute {name!r}")
    return importlib.import_module("tileweld.graph.graph").Graph
