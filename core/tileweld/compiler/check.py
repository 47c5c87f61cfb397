"""Compares a run with the NumPy reference, one kernel at a time.

Each kernel's reference starts from what the device really gave that kernel, so no error is blamed on a later one.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tileweld import fusion
from tileweld.compiler.compare import difference, relative_error
from tileweld.compiler.driver import plan_of
from tileweld.compiler.memory import plan_memory
from tileweld.dtypes import INT32, INT64, is_float
from tileweld.errors import TileweldError
from tileweld.executable import Slot
from tileweld.fusion import Body, Edge, Plan
from tileweld.fusion.body import BodyStep, Literal, Parameter
from tileweld.graph import reference
from tileweld.graph.primitives import Elementwise
from tileweld.graph.tensor import RUN_STATE, Array, Computation
from tileweld.progress import progress
from tileweld.runtime.feeds import as_bytes, convert
from tileweld.runtime.inputs import Feeds
from tileweld.runtime.program import Program

#: An element may be off by this share of its own size plus its tensor's typical size.
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
#: Where a kernel rounds or compares, the share of its elements that may land on the other side of the step.
_FLIPS = 0.002
#: The relative error beyond which a result in float16 has departed from that in float32.
DEPARTURE = 0.02
_STEPS = frozenset({"floor", "ceil", "round", "round_divide"})


@dataclass(frozen=True)
class Verdict:
    #: By output, ‖got − want‖ / ‖want‖ against the reference of the whole graph.
    errors: dict[str, float]
    #: The first kernel that differs, as an index into `Program.kernels`.
    kernel: int | None
    #: What is wrong; empty if nothing is.
    fault: str


def check(
    program: Program,
    source: Computation,
    feeds: Feeds,
    outputs: Mapping[str, Array],
    tolerance: float | None = None,
    fuse: bool = True,
) -> Verdict:
    """Judges `outputs`, which `program`, compiled from `source`, gave for `feeds`."""
    if RUN_STATE in source.inputs:
        raise TileweldError("The model draws random numbers, so no two runs agree. Leave out --check")
    arrays = {name: convert(feeds[name], *spec, name) for name, spec in program.inputs.items()}
    want = reference.evaluate(source, arrays)
    arrays = {name: array.astype(source.inputs[name].dtype) for name, array in arrays.items()}
    errors = {name: relative_error(outputs[name], want[name]) for name in want}
    plan = plan_of(program)
    arrays = {
        name: _as_words(x) if name in plan.paired_inputs else x.astype(plan.inputs[name].dtype)
        for name, x in arrays.items()
    }
    # A Program keeps no weights on the host, so they come from planning the graph again.
    again = fusion.plan(source, program.device.capabilities, precision="float16" if plan.half else None, fuse=fuse)
    pairs = (
        pair for a, b in zip(plan.groups, again.groups, strict=True) for pair in zip(a.reads, b.reads, strict=True)
    )
    given = {edge: again.constants[twin] for edge, twin in pairs if edge.constant}
    given |= {plan.inputs[name]: array for name, array in arrays.items()}
    #: What the device computed, and what the kernels' references compute among themselves.
    actual, ideal = dict(given), dict(given)
    uses = Counter([*plan.results, *(edge for group in plan.groups for edge in group.reads)])

    departed: tuple[int, str] | None = None
    with progress("Checking", len(plan.groups)) as bar:
        for number, (group, writes) in enumerate(zip(plan.groups, _stepwise(program, plan, arrays), strict=True)):
            bar.show(number, group.name)
            body, kernel = group.body, f"Kernel {number}, {group.name} ({', '.join(dict.fromkeys(group.ops))})"
            share = tolerance or _tolerance(body)
            for got, expected in zip(writes, _reference(body, [actual[x] for x in group.reads]), strict=True):
                if fault := difference(got, expected, share, _FLIPS * _has_steps(body)):
                    return Verdict(errors, number, f"{kernel}, is the first to differ: {fault}")
            actual.update(zip(group.writes, writes, strict=True))
            ideal.update(zip(group.writes, _reference(body, [ideal[x] for x in group.reads]), strict=True))
            for edge in group.writes if plan.half and departed is None else ():
                if (error := relative_error(actual[edge], ideal[edge])) > max(DEPARTURE, tolerance or 0):
                    departed = (
                        number,
                        f"{kernel}, is the first to depart from float32: {edge.label} is off by {error:.0%}",
                    )
            uses.subtract(group.reads)
            for edge in {*group.reads, *group.writes}:
                if not uses[edge]:
                    del actual[edge], ideal[edge]

    def shown(name: str, value: Array) -> Array:
        """A paired output's words are joined."""
        paired = name in plan.paired_outputs
        return np.ascontiguousarray(value).view(INT64).reshape(outputs[name].shape) if paired else value

    computed: dict[str, Edge] = {name: edge for name, edge in plan.outputs.items() if edge.size}
    for name, edge in computed.items():
        if not np.array_equal(
            shown(name, actual[edge]).astype(outputs[name].dtype), outputs[name], equal_nan=is_float(edge.dtype)
        ):
            fault = f"Each kernel is right alone, but output {name!r} changes when they run together"
            return Verdict(errors, None, f"{fault}. The backend doesn't order its launches")
    if departed and any(errors[name] > max(DEPARTURE, tolerance or 0) for name in computed):
        return Verdict(errors, departed[0], f"{departed[1]}. It magnifies float16's rounding, so use float32")
    if not any(_has_steps(group.body) for group in plan.groups):
        # Rounding may have built up, or the graph's rewrites may be at fault. Their own reference tells which.
        share = tolerance or max((_tolerance(group.body) for group in plan.groups), default=0.0)
        for name, edge in computed.items():
            if relative_error(shown(name, ideal[edge]).astype(want[name].dtype), want[name]) > share:
                return Verdict(errors, None, f"Each kernel is right, but simplifying the graph changed output {name!r}")
    return Verdict(errors, None, "")


def _as_words(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1, 1).view(INT32)


def _reference(body: Body, reads: Sequence[Array]) -> list[Array]:
    """What a kernel should write, with floats in float64."""
    uses = Counter([*body.writes, *(each for step in body.steps for each in step.inputs)])
    values: dict[BodyStep, Array] = {}
    for step in body.steps:
        match step.op:
            case Parameter(index):
                value = reads[index]
            case Literal(number):
                value = np.broadcast_to(np.array(number, step.dtype), step.shape)
            case op:
                with np.errstate(all="ignore"):
                    value = op.reference(*(values[each] for each in step.inputs))
        values[step] = reference.widen(value)
        uses.subtract(step.inputs)
        for each in {each for each in step.inputs if not uses[each]}:
            del values[each]
    return [values[step] for step in body.writes]


def _stepwise(program: Program, plan: Plan, arrays: Mapping[str, Array]) -> Iterator[list[Array]]:
    """Runs the Program's own launches one by one, and yields what each wrote."""
    session, loaded = program.device._session(), program._widening.launcher.open().loaded
    with session.lock:  # Held throughout, since another run would overwrite the scratch buffers.
        resident = [program.device.upload(array) for array in arrays.values()]
        bound = {Slot("input", n): array._block.buffer for n, array in enumerate(resident)}
        bound |= {Slot("result", n): session.allocate(x.size * x.dtype.itemsize) for n, x in enumerate(plan.results)}
        bound |= {Slot("result", len(plan.results)): session.allocate(port.size) for port in loaded.executable.report}
        launches = (dataclasses.replace(launch, waits=True) for launch in loaded.launches(bound))
        for placement, dispatch in zip(plan_memory(plan).placements, loaded.executable.dispatches, strict=True):
            group, own = placement.group, [*itertools.islice(launches, dispatch.launches)]
            session.open().record(own, (), ()).run((), ())
            launch = own[0]
            buffers = dict(zip(group.slots, launch.buffers, strict=False))
            buffers |= {group.writes[write]: launch.buffers[read] for read, write in group.body.in_place}
            writes = [np.empty(x.shape, dtype) for x, dtype in zip(group.writes, group.body.write_types, strict=True)]
            for edge, out in zip(group.writes, writes, strict=True):
                session.open().read(buffers[edge], as_bytes(out))
            yield writes


def _tolerance(body: Body) -> float:
    """That of its narrowest float."""
    names = {dtype.name for dtype in (*body.read_types, *body.write_types, *(step.dtype for step in body.steps))}
    return max(TOLERANCE.get(name, 0.0) for name in (*names, "float16" if body.half else "float32"))


def _has_steps(body: Body) -> bool:
    """Whether a last-place error in a float can become a large one."""
    return any(
        (isinstance(step.op, Elementwise) and step.op.kind in _STEPS)
        or (not is_float(step.dtype) and any(is_float(source.dtype) for source in step.inputs))
        for step in body.steps
    )
