"""Runs a network that has cuts: its stages on the device, and between them its steps on the host."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tileweld.buckets import MAX_PROGRAMS
from tileweld.frontends.onnx.importer import give_out, results_of
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import ImportedGraph, Value
from tileweld.frontends.onnx.stages import Stage, stages_of
from tileweld.graph import Graph
from tileweld.runtime import Program

#: Constants of up to this many elements are told apart by their values, and others by their identity.
_SMALL = 64


class Built(NamedTuple):
    """A stage at its first run. One that launches nothing has no Program."""

    cuts: tuple[str, ...]
    graph: Callable[[], Graph]
    program: Program | None
    feeds: dict[str, Any]


class _Compiled(NamedTuple):
    program: Program | None
    #: Each part is a constant, or only the name of an input or of the Program's output.
    results: list[Value]
    #: Alive, so that nothing else gets their identity.
    constants: list[Value]


def _each(value: Value, change: Callable[[Value], Value]) -> Value:
    return change(value) if value.items is None else replace(value, items=tuple(_each(v, change) for v in value.items))


def _varying(value: Value) -> Value:
    # The items of a sequence came through here before.
    return value if value.is_input else replace(_each(value, _varying) if value.items else value, is_input=True)


def _named(name: str, value: Value) -> Iterator[tuple[str, Value]]:
    yield from ((name if value.items is None else f"{name}[{at}]", part) for at, part in enumerate(value.parts))


class Runner:
    def __init__(self, compile: Callable[[Graph], Program], observe: Callable[[Built], None] | None = None) -> None:
        self._compile, self._observe = compile, observe
        self._stages: dict[Network, list[Stage]] = {}
        #: The most recently used comes last.
        self._compiled: dict[Stage, dict[object, _Compiled]] = defaultdict(dict)
        self._lock = threading.Lock()

    def call(self, network: Network, given: Mapping[str, Value]) -> list[Value]:
        if network not in self._stages:
            self._stages[network] = stages_of(network)
        scope = {name: Value(array.dtype, array, name=name) for name, array in network.initializers.items()}
        # A loop's counter is no constant of its body.
        scope |= {name: _varying(value) if name in network.inputs else value for name, value in given.items()}
        for stage in self._stages[network]:
            part = stage.network
            inputs = {name: scope[name] for name in (*part.inputs, *part.captured) if name in scope}
            if stage.on_host:
                if self._observe and stage not in self._compiled:
                    self._observe(Built(stage.cuts, Graph, None, {}))
                    self._compiled[stage] = {}
                results = [*map(_varying, results_of(part, inputs, ImportedGraph(), self.call))]
            else:
                results = self._run(stage, inputs)
            scope.update(zip(part.outputs, results, strict=True))
        return [scope[name] for name in network.outputs]

    def close(self) -> None:
        with self._lock:
            for entry in (entry for entries in self._compiled.values() for entry in entries.values()):
                if entry.program is not None:
                    entry.program.close()
            self._compiled.clear()
            self._stages.clear()

    def _run(self, stage: Stage, inputs: Mapping[str, Value]) -> list[Value]:
        parts: dict[str, Value] = {}
        key: list[object] = []
        for whole, value in inputs.items():
            for name, part in _named(whole, value):
                if part.is_input and whole in stage.network.deciding:
                    part = replace(part, array=part.on_host(), resident=None)
                parts[name] = part
                key += [name, part.shape, part.dtype, part.is_input]
                if part.array is not None and (not part.is_input or whole in stage.network.deciding):
                    key.append(part.array.tobytes() if part.is_input or part.array.size <= _SMALL else id(part.array))
        graph = None
        with self._lock:
            entries = self._compiled[stage]
            if (entry := entries.pop(tuple(key), None)) is None:
                entry = self._build(stage.network, inputs, parts, graph := ImportedGraph())
                if len(entries) >= MAX_PROGRAMS:
                    del entries[next(iter(entries))]
            entries[tuple(key)] = entry
        feeds = {}
        if entry.program is not None:
            feeds = {
                n: parts[n].array if parts[n].resident is None else parts[n].resident for n in entry.program.inputs
            }
            for name, array in entry.program.run(feeds, to_host=False).items():
                parts[name] = Value(array.dtype, name=name, is_input=True, resident=array)
        if graph is not None and self._observe:
            self._observe(Built(stage.cuts, lambda: graph, entry.program, feeds))
        return [_each(value, lambda part: parts[part.name] if part.is_input else part) for value in entry.results]

    def _build(
        self, network: Network, inputs: Mapping[str, Value], parts: Mapping[str, Value], graph: ImportedGraph
    ) -> _Compiled:
        given, names = {}, {}
        for whole, value in inputs.items():
            made = []
            for name, _ in _named(whole, value):
                part = parts[name]
                if not part.is_input or whole in network.deciding:
                    made.append(Value(part.dtype, part.array, name=name, is_input=part.is_input))
                else:
                    made.append(Value(part.dtype, None, graph.typed_input(name, part.shape, part.dtype), name))
                if part.is_input:
                    names[made[-1]] = name
            given[whole] = made[0] if value.items is None else replace(value, items=tuple(made))

        def given_out(value: Value) -> Value:
            if value not in names:
                if value.array is not None:
                    return Value(value.dtype, value.array, name=value.name)
                taken = not value.name or value.name in graph.outputs or value.name in parts
                names[value] = f"{value.name}#{len(names)}" if taken else value.name
                give_out(graph, names[value], value)
            return Value(value.dtype, name=names[value], is_input=True)

        results = [_each(value, given_out) for value in results_of(network, given, graph)]
        constants = [part for part in parts.values() if not part.is_input]
        return _Compiled(self._compile(graph) if graph.outputs else None, results, constants)
