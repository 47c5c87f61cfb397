"""A stretch of the record, without its numbers: its graph, and the variants that are compiled from that."""

from __future__ import annotations

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from tileweld.dtypes import FLOAT32, INT64
from tileweld.frontends.common.graph import SourceGraph
from tileweld.frontends.common.source import Shapes, Values, liberties
from tileweld.frontends.torch.overwriting import OVERWRITING
from tileweld.graph.ops.call import acting_as
from tileweld.graph.tensor import Origin, Shape, Tensor
from tileweld.model.variants import Call, Variants
from tileweld.runtime import DeviceArray
from tileweld.torch.fitting import SIZES, Fitting
from tileweld.torch.programs import new_variants, run_variants
from tileweld.torch.recipes import Form, scalar_of
from tileweld.torch.storage import Value

#: Each holds Programs, and those hold memory for their intermediates.
_MOST_STRUCTURES = 512
_MOST_KINS = 8
_SCALARS, _OVERWRITES = "scalars", "overwrites"
_FLOAT_INPUT, _INTEGER_INPUT = (FLOAT32.name,), (INT64.name,)


class Node(NamedTuple):
    form: Form
    #: Its values, which are numbered as they first appear.
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    sizes: slice
    scalars: slice


def _nodes(forms: Sequence[Form], wires: Sequence[int]) -> Iterator[Node]:
    numbers, size, scalar = iter(wires), 0, 0
    for form in forms:
        (values, sizes, scalars), made = form.counts, sum(order is not None for order in form.orders)
        reads, makes = (tuple(itertools.islice(numbers, count)) for count in (values, made))
        yield Node(form, reads, makes, slice(size, size := size + sizes), slice(scalar, scalar := scalar + scalars))


class Structure:
    def __init__(self, forms: tuple[Form, ...], wires: tuple[int, ...], outputs: tuple[int, ...], kin: int) -> None:
        self.outputs, self._needed = outputs, set(outputs)
        #: By position in the stretch: those that an output needs.
        self.nodes: dict[int, Node] = {}
        for at, node in reversed([*enumerate(_nodes(forms, wires))]):
            if not self._needed.isdisjoint(node.makes):
                self._needed.update(node.reads)
                self.nodes[at] = node
        self.nodes = dict(reversed(self.nodes.items()))
        self.inputs = sorted(self._needed.difference(*(node.makes for node in self.nodes.values())))
        self.ends = [*self.inputs, *outputs]
        #: The inputs that an operator could write into.
        self.targets = [
            node.reads[0]
            for node in self.nodes.values()
            if (node.form.writes or node.form.step.kind in OVERWRITING) and node.reads[0] in self.inputs
        ]
        self._names = [f"x{number}" for number in self.inputs]
        self._output_names = [f"y{number}" for number in outputs]
        self._digest = hashlib.sha256(repr((forms, wires, outputs, kin)).encode()).hexdigest()
        #: Whether it failed to compile as a whole.
        self.is_refused = False
        self._scalars: Sequence[int | str] | None = None
        #: The positions of the scalars that have changed, and so are inputs.
        self._restless: list[int] = []
        self._variants: Variants | None = None
        #: The latest run's numbers, and what `_call_for` made of them.
        self._latest: tuple[Any, Call, dict[str, Any]] | None = None
        #: It outlasts the variants, since a size and a scalar often change at once.
        self._fitting = Fitting(self._names)

    def run(
        self,
        arrays: Sequence[Any],
        sizes: Sequence[int],
        scalars: Sequence[int | str],
        donated: Collection[int],
        overwrites: bool,
        counts: bool,
    ) -> list[DeviceArray]:
        """With `overwrites`, any result may take a donated input's memory. `counts` is as for a `Call`."""
        numbers = [array.shape for array in arrays], sizes, scalars, overwrites
        if self._latest is None or self._latest[0] != numbers:
            self._latest = None  # The next line may be interrupted, once it has changed what is built in.
            self._latest = numbers, *self._call_for(*numbers)
        _, call, feeds = self._latest
        if is_new := self._variants is None:
            self._variants = new_variants(self._fitting, f"{self._digest} {self._restless}")
        call = call.given(dict(zip(self._names, arrays, strict=True), **feeds), counts)
        results, _ = run_variants(self._variants, call, is_new, frozenset([f"x{number}" for number in donated]))
        return [*map(results.__getitem__, self._output_names)]

    def _call_for(
        self, shapes: Sequence[Shape], sizes: Sequence[int], scalars: Sequence[int | str], overwrites: bool
    ) -> tuple[Call, dict[str, Any]]:
        """Also gives the inputs that have the restless scalars."""
        feeds, built_in = {}, self._built_in(scalars)
        for kind, dtype in ((str, FLOAT32), (int, INT64)) if self._restless else ():
            if restless := [scalar_of(scalars[at]) for at in self._restless if type(scalars[at]) is kind]:
                with np.errstate(over="ignore"):
                    feeds[dtype.name] = np.array(restless, dtype)
        named = dict(zip(self._names, shapes, strict=True)) | {name: array.shape for name, array in feeds.items()}
        values = {SIZES: np.array(sizes, INT64), _SCALARS: built_in, _OVERWRITES: overwrites}
        return Call(self._build, named, values, {}).for_reuse(), feeds

    def expect_floats_to_change(self, scalars: Sequence[int | str]) -> None:
        """Before the first run, makes them inputs. An exponent stays, since a constant one is far cheaper."""
        if self._scalars is None and not self._restless:
            spans = (node.scalars for node in self.nodes.values() if node.form.step.kind != "pow")
            self._restless = [at for span in spans for at in range(span.start, span.stop) if type(scalars[at]) is str]

    def _built_in(self, scalars: Sequence[int | str]) -> tuple[Any, ...]:
        """In place of a scalar that is an input, the name of that."""
        built_in: list[Any] = [*scalars]
        for at in self._restless:
            built_in[at] = _FLOAT_INPUT if type(scalars[at]) is str else _INTEGER_INPUT
        if self._scalars is not None and built_in != self._scalars:
            changed = (at for at, pair in enumerate(zip(built_in, self._scalars, strict=True)) if pair[0] != pair[1])
            self._restless, self._scalars, self._variants = sorted({*self._restless, *changed}), None, None
            return self._built_in(scalars)
        self._scalars = built_in
        return tuple(built_in)

    def _build(self, shapes: Shapes, given: Values) -> SourceGraph:
        graph, sizes, values = SourceGraph(resident=True), given[SIZES].tolist(), dict[int, Any]()
        if given[_OVERWRITES]:
            graph.spent = liberties.get().donated
        with acting_as(Origin("scalar", graph._scope)):
            lists = {name: graph.input(name, shapes[name], name) for name in sorted(shapes.keys() - self._names)}
            taken = {name: map(x.__getitem__, itertools.count()) for name, x in lists.items()}
            scalars = [next(taken[x[0]]) if type(x) is tuple else scalar_of(x) for x in given[_SCALARS]]
        for at, (form, reads, makes, own_sizes, own_scalars) in self.nodes.items():
            operands = [operand for operand in form.operands if operand.view is not None]
            for number, operand in zip(reads, operands, strict=True):
                if number not in values:
                    values[number] = graph.typed_input(f"x{number}", shapes[f"x{number}"], operand.dtype)
            used, inputs = [number in self._needed for number in makes], [values[number] for number in reads]
            with acting_as(Origin(form.step.kind, graph._scope, str(at)), form.step.kind):
                made = form.apply(str(at), inputs, sizes[own_sizes], scalars[own_scalars], used)
            values.update(zip(makes, made, strict=True))
        for number, dtype in self._output_types():
            result: Tensor = values[number]
            graph.typed_output(f"y{number}", result, dtype)
        return graph

    def _output_types(self) -> Iterator[tuple[int, Any]]:
        for form, _, makes, *_ in self.nodes.values():
            dtypes = (dtype for dtype, order in zip(form.step.dtypes, form.orders, strict=True) if order is not None)
            yield from (pair for pair in zip(makes, dtypes, strict=True) if pair[0] in self.outputs)

    def spread(self, errors: dict[int, Exception], failed: Collection[tuple[int, Exception]] = ()) -> None:
        """Adds what depends on the values with errors, or on the nodes that failed. Position -1 stands for all."""
        own = dict(failed)
        for at, node in self.nodes.items():
            inherited = (errors[number] for number in node.reads if number in errors)
            if error := own.get(at) or own.get(-1) or next(inherited, None):
                errors.update(dict.fromkeys(node.makes, error))


_known: OrderedDict[Any, Structure] = OrderedDict()
forget_all = _known.clear


def structure_of(forms: tuple[Form, ...], wires: tuple[int, ...], outputs: tuple[int, ...], kin: int = 0) -> Structure:
    """`wires` has, for each form in turn, the numbers of the values that it reads, and then of those that it makes."""
    key = forms, wires, outputs, kin
    if (structure := _known.get(key)) is None:
        structure = _known[key] = Structure(*key)
        if len(_known) > _MOST_STRUCTURES:
            _known.popitem(last=False)
    _known.move_to_end(key)
    return structure


class Pass:
    """The chunks of one call of a model. Those that are alike share a Structure, unless their sizes differ.

    The levels of a UNet would otherwise look like one step whose sizes change, and get the slower kernels for that.
    """

    def __init__(self) -> None:
        self._starts: set[ref[Value]] = set()
        self._sizes: dict[Structure, list[Any]] = {}

    def begin_chunk(self, weights: Value | None) -> None:
        """Where its first weights come round again, so has the call."""
        if weights is not None:
            if ref(weights) in self._starts:
                self.end()
            self._starts.add(ref(weights))

    def end(self) -> None:
        if self._sizes:
            self._starts.clear()
            self._sizes.clear()

    def kin_of(self, structure: Structure, sizes: Any) -> tuple[int, bool]:
        """How many other sizes came before these, and whether this is their first chunk."""
        seen = self._sizes.setdefault(structure, [])
        if sizes in seen:
            return seen.index(sizes), False
        if len(seen) < _MOST_KINS:
            seen.append(sizes)
        return len(seen) - 1, True
