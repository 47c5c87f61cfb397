"""An ONNX model that the program cache knows. It is parsed only if a graph is needed after all."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from tileweld.errors import ModelError
from tileweld.frontends.common.source import Feeds, Shapes, SourceGraph, Stage, StageRunner, TensorInfo, Values
from tileweld.frontends.onnx.contents import Contents, Piece

if TYPE_CHECKING:
    from tileweld.frontends.onnx.source import OnnxSource


class Outline(NamedTuple):
    """What a `Source` tells without building a graph, and the external data that it was read with."""

    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    optional: frozenset[str]
    by_value: frozenset[str]
    has_breaks: bool
    in_float64: bool
    pieces: tuple[Piece, ...]
    external_digest: str

    @staticmethod
    def of(source: OnnxSource, contents: Contents) -> Outline:
        by_value = frozenset(source.inputs.keys() & source.by_value)
        optional = frozenset(source.inputs.keys() & source.optional)
        pieces = tuple(contents.pieces)
        facts = source.inputs, source.outputs, optional, by_value, source.has_breaks, source.in_float64
        return Outline(*facts, pieces, contents.external_digest(pieces))

    def holds_for(self, contents: Contents) -> bool:
        """Reads the external data. Parsing will tell what is wrong with any that can't be read."""
        try:
            return contents.external_digest(self.pieces) == self.external_digest
        except (ModelError, ValueError):
            return False


def parse(contents: Contents, exact: bool) -> OnnxSource:
    from tileweld.frontends.onnx.source import read

    return read(contents, exact)


class DeferredSource:
    dims = None

    def __init__(self, outline: Outline, contents: Contents, exact: bool) -> None:
        self.inputs, self.outputs, self.optional, self.by_value, self.has_breaks, self.in_float64, *_ = outline
        self._held: Contents | OnnxSource = contents
        self._exact, self._lock = exact, threading.Lock()

    def _parsed(self) -> OnnxSource:
        with self._lock:
            if isinstance(self._held, Contents):
                self._held = parse(self._held, self._exact)
            return self._held

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parsed().__reduce__()

    def build(self, shapes: Shapes, values: Values) -> SourceGraph:
        return self._parsed().build(shapes, values)

    def run_stages(self, feeds: Feeds, runner: StageRunner) -> dict[str, Any]:
        return self._parsed().run_stages(feeds, runner)

    def place_of(self, stage: Stage) -> tuple[int, int] | None:
        return self._parsed().place_of(stage)
