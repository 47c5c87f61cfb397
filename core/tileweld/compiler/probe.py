"""Finds out where a fragment's elements lie, which no API promises, by running a kernel."""

import functools
import math
from dataclasses import replace

import numpy as np

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentLayout, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr, apply
from tileweld.blueprint.index import Index
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.writer import Writer
from tileweld.errors import DeviceError
from tileweld.executable import Code
from tileweld.fusion import Plan
from tileweld.graph.dtypes import FLOAT16
from tileweld.graph.primitives import Attention
from tileweld.graph.tensor import Array
from tileweld.plugin.backend import Launch
from tileweld.runtime import Device
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.selection import registry

_WORDS = ir.Type("u32", 4)
#: Arguments of exp2 that an API may leave undefined, with the results that attention needs.
_POWERS = ((-math.inf, 0.0), (-3e38, 0.0), (math.nan, math.nan), (0.0, 1.0))


def fitted(device: Device, plan: Plan) -> Device:
    """The device with its `fragment_layout`, if the plan can use that and every plugin knows the instructions."""
    capabilities, plugins = device.capabilities, registry()
    roots = (group.body.root for group in plan.groups)
    attends = any(x and isinstance(x.op, Attention) and (plan.half or x.inputs[0].dtype == FLOAT16) for x in roots)
    if not attends or capabilities.kind != "gpu":
        return device
    shape = fragment_shape(FLOAT16, capabilities)
    versions = (plugins.interface(device._backend), *(version for _, version in plugins.rewrites))
    if not (capabilities.fragment_access and shape and shape.m == shape.n == shape.k) or min(versions) < 2:
        return device
    found = device._session().layouts
    if shape not in found:
        try:
            found[shape] = _layout(*_run(device, shape), shape.m)
        except DeviceError:
            found[shape] = None
    return device.with_capabilities(replace(capabilities, fragment_layout=found[shape]))


def _run(device: Device, shape: FragmentShape) -> tuple[Array, Array, Array]:
    side, lanes, session = shape.m, device.capabilities.subgroup_size, device._session()
    blueprint = legalize(_blueprint(shape, device.capabilities), device.capabilities, 2)
    built = session.kernel(Code(f"probe {shape}", blueprint.signature, device._backend.lower(blueprint, device._info)))
    matrices = np.stack([np.arange(side * side).reshape(side, side), np.eye(side)]).astype(FLOAT16)
    given = [session.weight(as_bytes(each)) for each in (matrices, np.array(_POWERS, np.float32))]
    results = np.empty((2 * side * side // lanes + len(_POWERS), lanes), np.float32)
    with session.lock:
        buffers = (*(each.buffer for each in given), session.allocate(results.nbytes))
        session.open().record([Launch(built.handle, blueprint.signature, buffers)], (), ()).run((), ())
        session.open().read(buffers[-1], as_bytes(results))
    count = side * side // lanes
    return results[:count], results[count : 2 * count], results[2 * count :, 0]


def _blueprint(shape: FragmentShape, capabilities: Capabilities) -> ir.Blueprint:
    """Multiplies a matrix of numbered places by the identity, and then multiplies the elements of that by it again."""
    lanes, pitch = capabilities.subgroup_size, shape.k // 8
    k = Writer("probe", 1, lanes, lanes)
    matrices, powers, results = k.buffer("matrices", "read"), k.buffer("powers", "read"), k.buffer("results", "write")
    memory = k.workgroup_memory("tile", _WORDS, 2 * shape.m * pitch)
    for first in range(0, memory.length, lanes):
        with k.when(k.inside(at := k.local_id + first, memory.length)):
            k.write(memory, at, k.read(matrices, _WORDS, at))
    k.barrier()
    lhs, rhs, total = (ir.Fragment(shape, role) for role in ("lhs", "rhs", "accumulator"))
    places, identity = k.new_value(lhs), k.new_value(rhs)
    k.emit(ir.FragmentLoad(places, memory, ir.Const(ir.I32, 0), pitch))
    k.emit(ir.FragmentLoad(identity, memory, ir.Const(ir.I32, shape.m * pitch), pitch))

    def elements(left: ir.Operand, start: ir.Operand) -> list[ir.Operand]:
        product = k.let("mma", total, left, identity, start)
        return [k.let("element", ir.F32, product, ir.Const(ir.I32, at)) for at in range(shape.m * shape.n // lanes)]

    once = elements(places, ir.Const(total, 0))
    twice = elements(k.let("fragment", lhs, *once), k.let("fragment", total, *once))
    found = [apply("exp2", k.read(powers, ir.F32, Index(2 * at))) for at in range(len(_POWERS))]
    for number, value in enumerate([*map(functools.partial(Expr, k), once + twice), *found]):
        k.write(results, k.local_id + number * lanes, value)
    return k.finish()


def _layout(places: Array, doubled: Array, powers: Array, side: int) -> FragmentLayout | None:
    """`places` has each element's row-major position, by its number and its lane."""
    sound = np.allclose(powers, [result for _, result in _POWERS], 1e-6, 1e-30, equal_nan=True)
    if not (
        sound and np.array_equal(doubled, 2 * places) and np.array_equal(np.sort(places, None), range(side * side))
    ):
        return None
    spots = np.stack(np.divmod(places.astype(int), side), -1)
    bits = np.arange(places.shape[1].bit_length() - 1)
    steps = spots[0, 1 << bits] - spots[0, 0]
    expected = spots[:, :1] + (np.arange(places.shape[1])[:, None] >> bits & 1) @ steps
    if not np.array_equal(spots, expected) or steps.all(1).any() or (steps < 0).any():
        return None
    return FragmentLayout(*(tuple((int(row), int(column)) for row, column in each) for each in (steps, spots[:, 0])))
