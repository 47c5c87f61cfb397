"""A model that the program cache knows. It is parsed only if a graph is needed after all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tileweld.errors import ModelError
from tileweld.frontends.common.contents import Contents, Piece
from tileweld.frontends.common.source import Feeds, Shapes, Source, Stage, StageRunner, TensorInfo, Values

if TYPE_CHECKING:
    from tileweld.frontends.common.graph import SourceGraph


class Outline(NamedTuple):
    """What a `Source` tells without building a graph, and the external data that it was read with."""

    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    optional: frozenset[str]
    by_value: frozenset[str]
    has_breaks: bool
    in_float64: bool
    dims: Mapping[str, Any] | None
    pieces: tuple[Piece, ...]
    external_digest: str

    @staticmethod
    def of(source: Source, contents: Contents) -> Outline:
        by_value = frozenset(source.inputs.keys() & source.by_value)
        optional = frozenset(source.inputs.keys() & source.optional)
        pieces = tuple(contents.pieces)
        facts = dict(source.inputs), dict(source.outputs), optional, by_value, source.has_breaks, source.in_float64
        return Outline(*facts, source.dims, pieces, contents.external_digest(pieces))

    def holds_for(self, contents: Contents) -> bool:
        """Reads the external data. Parsing will tell what is wrong with any that can't be read."""
        try:
            return contents.external_digest(self.pieces) == self.external_digest
        except (ModelError, ValueError):
            return False


def _itself(source: Source) -> Source:
    return source


class DeferredSource:
    def __init__(self, outline: Outline, contents: Contents, parse: Callable[[Contents], Source]) -> None:
        self.inputs, self.outputs, self.optional, self.by_value, self.has_breaks, self.in_float64 = outline[:6]
        self.dims = outline.dims
        self._held: Contents | Source = contents
        self._parse, self._lock = parse, threading.Lock()

    def _parsed(self) -> Source:
        with self._lock:
            if isinstance(self._held, Contents):
                self._held = self._parse(self._held)
            return self._held

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self._parsed(),)

    def build(self, shapes: Shapes, values: Values) -> SourceGraph:
        return self._parsed().build(shapes, values)

    def run_stages(self, feeds: Feeds, runner: StageRunner) -> dict[str, Any]:
        return self._parsed().run_stages(feeds, runner)

    def place_of(self, stage: Stage) -> Any:
        return self._parsed().place_of(stage)
