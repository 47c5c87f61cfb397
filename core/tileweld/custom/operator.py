"""`tw.kernel`: records a user's function as an operator, and checks it against their reference."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tileweld.compiler.compare import difference, typical_size
from tileweld.custom import lines, simulation
from tileweld.custom.lines import Mistake, blaming
from tileweld.custom.recorder import NO_INT64, Recorder
from tileweld.custom.writer import KernelTensor, KernelWriter
from tileweld.dtypes import INT64, as_dtype, is_float
from tileweld.errors import GraphError
from tileweld.graph import Graph
from tileweld.graph.ops import call
from tileweld.graph.primitives import Constant, Custom
from tileweld.graph.primitives.custom import Script, walk
from tileweld.graph.reference import widen
from tileweld.graph.sizes import Guard, Size, is_empty, noting, unknowns, value_of
from tileweld.graph.tensor import Array, Origin, Scope, Shape, Tensor

#: A simulation of this cost takes a second or so. Beyond it, the check tries smaller sizes first.
_AFFORDABLE = 2**27
#: Sizes shrink by multiples of this, so that a kernel's tiles divide them as before.
_STEP = 16
#: What the check takes for a Dim: the first that the graph's operators allow.
_LENGTHS = (37, 48, 64, 256)


def kernel(
    write: Callable[..., object],
    infer: Callable[..., Any],
    reference: Callable[..., Any],
    *,
    check: bool = True,
    example: Callable[..., Sequence[Any]] | None = None,
    tolerance: float = 1e-4,
) -> Callable[..., Any]:
    """Makes an operator. It takes tensors, and passes any keyword arguments on to the first three functions.

    Args:
        write: Takes a writer, the operands and the results, and says what each invocation does.
        infer: Takes the operands. Gives the result's (shape, dtype), or a list of those for several.
        reference: Takes NumPy arrays, with floats as float64. Gives the result, or a tuple of several.
        check: Whether to compare `write` with `reference`, on the host, when the operator first meets each shape.
        example: Takes the check's random arrays, and gives arrays of those shapes that the kernel is meant for.
        tolerance: The share of its own size, plus its tensor's typical size, by which a float may differ.
    """
    for name, function in {"write": write, "infer": infer, "reference": reference, "example": example or len}.items():
        if not callable(function):
            raise GraphError(f"kernel: {name} must be a function, but is {function!r}")
    return _Operator(write, infer, reference, bool(check), example, call.real(tolerance, "the tolerance"))


class _Trace(NamedTuple):
    script: Script
    results: list[Custom]
    lengths: list[Size]
    #: Whether `infer` gave a list.
    several: bool


@dataclass(eq=False, repr=False)
class _Operator:
    write: Callable[..., object]
    infer: Callable[..., Any]
    reference: Callable[..., Any]
    check: bool
    example: Callable[..., Sequence[Any]] | None
    tolerance: float
    #: The scripts that have passed, with their operands' shapes and types.
    passed: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return getattr(self.write, "__name__", "kernel")

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def __call__(self, *operands: Any, **options: Any) -> Any:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        if not tensors:
            raise GraphError(f"{self.name}: no argument is a tensor. Make one with Graph.input or .constant")
        if any(isinstance(x, Tensor) for x in options.values()):
            raise GraphError(f"{self.name}: keyword arguments are built into the kernel. Pass a tensor by position")
        with call.acting_as(Origin(self.name, tensors[0].origin.scope, line=os.path.basename(lines.current()))):
            return self.apply([call.tensor(x) for x in operands], options)

    def apply(self, operands: list[Tensor], options: dict[str, Any]) -> Any:
        trace = self.trace(operands, options)
        key = repr((trace.results, trace.lengths, [(x.shape, x.dtype) for x in operands]))
        if self.check and key not in self.passed:
            self.verify(operands, options)
            self.passed.add(key)
        lengths = [call.constant(size) for size in trace.lengths]
        results = tuple(call.apply(op, *operands, *lengths) for op in trace.results)
        return results if trace.several else results[0]

    def trace(self, operands: Sequence[Tensor], options: Mapping[str, Any]) -> _Trace:
        with blaming(self.infer):
            inferred = self.infer(*operands, **options)
            pairs = inferred if isinstance(inferred, list) else [inferred]
            if not pairs or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
                raise GraphError(f"infer must give (shape, dtype), or a list of those, but gave {inferred!r}")
            results = [(call.sizes(shape, least=0), as_dtype(dtype)) for shape, dtype in pairs]
            if INT64 in (dtype for _, dtype in results):
                raise GraphError(NO_INT64)
        if INT64 in (x.dtype for x in operands):
            raise GraphError(NO_INT64)
        recorder, notes = Recorder(len(operands)), noting.get()
        k, scope = KernelWriter(recorder), Scope(guards=notes[0] if notes else {})
        buffers = [KernelTensor(recorder, at, x.shape, x.dtype, False) for at, x in enumerate(operands)]
        buffers += [KernelTensor(recorder, at, *result, True) for at, result in enumerate(results)]
        try:
            with call.acting_as(Origin("kernel", scope, line=lines.definition(self.write))), blaming(self.write):
                if self.write(k, *buffers, **options) is not None:
                    raise GraphError("write must return nothing. Assign to the result's elements instead")
                script = k._finish()
        except Mistake as error:
            error.args = (str(error).removeprefix("kernel: "),)
            raise
        stored = {each.detail for each in walk(script.body) if each.kind == "store"}
        if unwritten := [at for at, (shape, _) in enumerate(results) if at not in stored and not is_empty(shape)]:
            raise Mistake.at(lines.definition(self.write), f"nothing is written to result {unwritten[0]}")
        first = Custom(script, 0, *results[0], len(operands), self.reference, (*options.items(),))
        first = replace(first, lengths=len(recorder.lengths))
        ops = [replace(first, result=at, shape=shape, dtype=dtype) for at, (shape, dtype) in enumerate(results)]
        return _Trace(script, ops, list(recorder.lengths), isinstance(inferred, list))

    def verify(self, operands: Sequence[Tensor], options: Mapping[str, Any]) -> None:
        notes = noting.get()
        sizes = [*(size for x in operands for size in x.shape), *options.values()]
        lengths = _example_lengths(sizes, list(notes[0]) if notes else [])
        options = {name: value_of(value, lengths) for name, value in options.items()}
        shapes = small = [tuple(value_of(size, lengths) for size in x.shape) for x in operands]
        trace = whole = self.trace(_stand_ins(operands, shapes), options)
        try:
            while simulation.cost(trace.script) > _AFFORDABLE and small != (small := _shrunk(small)):
                trace = self.trace(_stand_ins(operands, small), options)
            if trace is not whole:
                return self.compare(trace, operands, small, options)
        except GraphError:
            pass  # The kernel may not be meant for those sizes, so the real ones decide.
        return self.compare(whole, operands, shapes, options)

    def compare(
        self, trace: _Trace, operands: Sequence[Tensor], shapes: Sequence[Shape], options: Mapping[str, Any]
    ) -> None:
        where = f"on random operands of shapes {', '.join(map(str, shapes))}"
        advice = f". That was {where}. If it needs others, give tw.kernel an example function"
        for signed in (True, False):  # A logarithm or a root of signed data gives NaN, which would hide any fault.
            arrays = self.arrays(operands, shapes, signed)
            with blaming(self.reference, advice), np.errstate(all="ignore"):
                given = self.reference(*(x.copy() for x in arrays), **options)
            given = given if isinstance(given, tuple) else (given,)
            with blaming(self.reference):
                if len(given) != len(trace.results):
                    raise GraphError(f"the reference must give a tuple of {len(trace.results)}, as infer does")
                wanted = [op.conformed(x) for op, x in zip(trace.results, given, strict=True)]
            if all(np.count_nonzero(np.isfinite(x)) >= 0.9 * x.size for x in wanted):
                break
        run = simulation.Simulation(trace.script, arrays, [op.shape for op in trace.results])
        statements = {each.number: each for each in walk(trace.script.body)}
        strays = "".join(f". {line} reads outside an operand, and so gets 0" for line in run.strays)
        for at, (result, want) in enumerate(zip(run.results, wanted, strict=True)):
            if (missed := result.owners < 0).any():
                raise Mistake.at(
                    next(x.line for x in statements.values() if x.kind == "store" and x.detail == at),
                    f"{missed.sum():,} elements of result {at}, of shape {missed.shape}, are never written. "
                    f"The first is {np.argwhere(np.atleast_1d(missed))[0].tolist()}. Check the grid and the indices",
                )
            got = result.values.astype(want.dtype)
            if fault := difference(got, want, self.tolerance):
                line = statements[int(result.statements.flat[_worst(got, want)])].line
                raise Mistake.at(line, f"the kernel and its reference differ {where}: {fault}{strays}")

    def arrays(self, operands: Sequence[Tensor], shapes: Sequence[Shape], signed: bool) -> list[Array]:
        """A constant keeps its values. Any other int32 could index any axis that is longer than 1."""
        random, arrays = np.random.default_rng(0), list[Array]()
        shortest = min((size for shape in shapes for size in shape if size > 1), default=2)
        for x, shape in zip(operands, shapes, strict=True):
            if isinstance(x.op, Constant):
                values = np.asarray(x.op.value[tuple(map(slice, shape))])
            elif is_float(x.dtype):
                values = random.uniform(-2 * signed, 2, shape)
            else:
                values = random.integers(0, {"bool": 2, "int32": shortest}.get(x.dtype.name, 256), shape)
            arrays.append(widen(np.asarray(values).astype(x.dtype)))
        if self.example is None:
            return arrays
        with blaming(self.example):
            given = self.example(*(x.copy() for x in arrays))
            given = (given,) if isinstance(given, np.ndarray) and len(arrays) == 1 else given
            if [np.shape(x) for x in given] != list(shapes):
                raise GraphError(f"example must give arrays of the shapes that it is given: {list(shapes)}")
            return [widen(np.asarray(array, x.dtype)) for array, x in zip(given, operands, strict=True)]


def _worst(got: Array, want: Array) -> int:
    got, want = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(abs(got - want) / (abs(want) + typical_size(want)), nan=np.inf)
    return int(np.argmax(np.where(np.isclose(got, want, 0, 0, equal_nan=True), -1, shares)))


def _stand_ins(operands: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
    graph, pairs = Graph(), zip(operands, shapes, strict=True)
    return [graph.input(f"operand {at}", shape, x.dtype) for at, (x, shape) in enumerate(pairs)]


def _shrunk(shapes: Sequence[Shape]) -> list[Shape]:
    """About halves the greatest size that it can. Sizes that were equal, or differed, still are or do."""
    sizes = {size for shape in shapes for size in shape}
    for old in sorted(sizes, reverse=True):
        choices = range(old - old // (2 * _STEP) * _STEP, old, _STEP)
        if old > 4 * _STEP and (new := next((size for size in choices if size not in sizes), None)):
            return [tuple(new if size == old else size for size in shape) for shape in shapes]
    return list(shapes)


def _example_lengths(sizes: Sequence[Any], guards: Sequence[Guard]) -> dict[str, int]:
    """Short lengths for the Dims, which differ if the guards let them."""
    names = {dim.name for dim in unknowns(*sizes)}
    guards = [each for each in guards if names & {dim.name for dim in unknowns(each.size)}]
    dims = sorted({*unknowns(*sizes, *(each.size for each in guards))})
    for length, gap in itertools.product(_LENGTHS, (_STEP, 0)):
        lengths = {dim.name: min(dim.high, length + gap * at) for at, dim in enumerate(dims)}
        if all(each.holds(lengths) for each in guards):
            return lengths
    return {dim.name: dim.high if dim.example is None else dim.example for dim in dims}
