"""Finds out what no API promises, by running kernels: where a fragment's elements lie, and whether warpgroups work."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.blueprint import ir, warpgroups
from tileweld.blueprint.capabilities import Capabilities, FragmentLayout, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.sampler import pack
from tileweld.blueprint.warpgroups import LINE, ROWS, WARPGROUP
from tileweld.blueprint.writer import Writer
from tileweld.compiler.codegen import KernelCompiler
from tileweld.dtypes import FLOAT16, MatrixElement, element_type, multiplied_as
from tileweld.errors import DeviceError
from tileweld.fusion import Plan
from tileweld.graph.primitives import Attention, AttentionPass, Contraction
from tileweld.graph.tensor import Array
from tileweld.kernels.contraction.staging import shares
from tileweld.plugin.backend import Launch
from tileweld.runtime import Device
from tileweld.runtime.feeds import as_bytes

log = logging.getLogger("tileweld")

_WORDS = ir.Type("u32", 4)
#: Arguments of exp2 that an API may leave undefined, with the results that attention needs.
_POWERS = ((-math.inf, 0.0), (-3e38, 0.0), (math.nan, math.nan), (0.0, 1.0))


def fitted(compiler: KernelCompiler, plan: Plan) -> Device:
    """The device as far as it is known, with its `fragment_layout` if the plan can use that."""
    device = compiler.device
    capabilities, shape = device.capabilities, fragment_shape(FLOAT16, device.capabilities)
    products = Attention | AttentionPass | Contraction
    roots = [x for group in plan.groups if (x := group.body.root) and isinstance(x.op, products)]
    if capabilities.kind != "gpu" or not any(plan.half or x.inputs[0].dtype.itemsize < 4 for x in roots):
        return device
    if not compiler.session.probed.get("warpgroups", True):
        capabilities = replace(capabilities, squad_memory=0)
    if capabilities.fragment_access and not capabilities.fragment_layout and shape:
        capabilities = _with_layout(compiler, capabilities, shape)
    is_asked = any(element_type(x.inputs[0].dtype).matrix == "bf16" for x in roots)
    if is_asked and not _once(compiler, "bfloat16", functools.partial(_bfloat16_works, capabilities)):
        capabilities = replace(capabilities, fragments=tuple(x for x in capabilities.fragments if x.element != "bf16"))
    return device if capabilities == device.capabilities else device.with_capabilities(capabilities)


def _with_layout(compiler: KernelCompiler, capabilities: Capabilities, shape: FragmentShape) -> Capabilities:
    """Failing that, it keeps `fragment_access` only if that works."""
    may_have_one = shape.m == shape.n == shape.k and not capabilities.hides_layout
    if may_have_one and (layout := _once(compiler, str(shape), functools.partial(_fragment_layout, shape))):
        return replace(capabilities, fragment_layout=layout)
    works = capabilities.fragment_scaling and _once(compiler, "access", functools.partial(_access_works, shape))
    return replace(capabilities, fragment_access=bool(works))


def warpgroups_fail(compiler: KernelCompiler) -> bool:
    """Asked once kernels with warpgroups are written, so that writing them needn't wait for the device to open."""
    return bool(compiler.device.capabilities.squad_memory) and not _once(compiler, "warpgroups", _warpgroups_work)


def _once(compiler: KernelCompiler, name: str, probe: Callable[[KernelCompiler], Any]) -> Any:
    found = compiler.session.probed
    if name not in found:
        try:
            found[name] = probe(compiler)
        except DeviceError as error:
            log.info("The probe of %s failed, so kernels do without: %s", name, error)
            found[name] = None
    return found[name]


def _run(compiler: KernelCompiler, blueprint: ir.Blueprint, inputs: Sequence[Array], shape: tuple[int, ...]) -> Array:
    session, results = compiler.session, np.empty(shape, np.float32)
    legalized = functools.partial(legalize, blueprint, compiler.device.capabilities)
    built, _ = compiler.kernel(blueprint.name, legalized, blueprint.name).result()
    given = [session.weight(as_bytes(each)) for each in inputs]
    with session.lock:
        buffers = (*(each.buffer for each in given), session.allocate(results.nbytes))
        session.open().record([Launch(built.handle, built.code.signature, buffers)], (), ()).run((), ())
        session.open().read(buffers[-1], as_bytes(results))
    return results


def _bfloat16_works(capabilities: Capabilities, compiler: KernelCompiler) -> bool:
    """Kernels take its fragments to lie as float16's do."""
    shape, layout = fragment_shape(multiplied_as("bf16"), capabilities), capabilities.fragment_layout
    if shape is None or layout is None:
        return True
    has_layout = shape.m == shape.n == shape.k and _fragment_layout(shape, compiler) == layout
    return has_layout and (not capabilities.squad_memory or _warpgroups_work(compiler, "bf16"))


def _warpgroups_work(compiler: KernelCompiler, element: MatrixElement = "f16") -> bool:
    blueprint, operands, want = warpgroup_trial(compiler.device.capabilities.squad_memory, element)
    return bool(np.array_equal(_run(compiler, blueprint, [operands], want.shape), want))


def warpgroup_trial(size: int, element: MatrixElement = "f16") -> tuple[ir.Blueprint, Array, Array]:
    """A kernel, its input and its result. It multiplies at the far end of `size` bytes, and then multiplies that."""
    k, dtype = Writer(f"squad_probe_{element}", 1, WARPGROUP), multiplied_as(element)
    source, results = k.buffer("operands", "read"), k.buffer("results", "write")
    memory = k.workgroup_memory("tile", _WORDS, size // 1024 * 64)
    lhs = memory.length - 3 * ROWS * LINE
    for piece in (k.local_id + first for first in range(0, 3 * ROWS * LINE, WARPGROUP)):
        k.write(memory, warpgroups.place(k, piece // LINE, piece % LINE) + lhs, k.read(source, _WORDS, piece))
    k.barrier()
    first, second = ([k.variable(k.constant(1, "f32")) for _ in range(ROWS)] for _ in range(2))
    rhs = ir.Const(ir.I32, lhs + ROWS * LINE)
    totals = tuple(each.declared for each in first)
    k.emit(ir.SquadProduct(totals, element, memory, (ir.Const(ir.I32, lhs),), rhs, 4, adds=False))
    k.emit(ir.SquadWait(0, totals))
    pairs = (pack(k, vector([first[at].get(), first[at + 1].get()]), dtype) for at in range(0, ROWS, 2))
    totals = tuple(each.declared for each in second)
    k.emit(ir.SquadProduct(totals, element, memory, tuple(x.operand for x in pairs)[:16], rhs, 4, ROWS * LINE))
    k.emit(ir.SquadWait(0, totals))
    for run in warpgroups.runs(k, 2 * ROWS, is_spread=False):
        for at, number in enumerate(run.totals):
            place = (warpgroups.first_row(k) + run.down) * 2 * ROWS + run.across + at
            k.write(results, place, second[number].get() + first[number].get())

    a, *b = operands = np.random.default_rng(0).integers(-2, 3, (3, ROWS, ROWS))  # bfloat16 holds their sums.
    once = a @ np.vstack(b).T
    return k.finish(), operands.astype(dtype), (once[:, :ROWS] @ np.hstack(b) + 1 + once).astype(np.float32)


def _access_works(shape: FragmentShape, compiler: KernelCompiler) -> bool:
    """Whether an accumulator that is made of another's elements has the same bits, even those of subnormals."""
    lanes, pitch, size = compiler.device.capabilities.subgroup_size, shape.n // 4, shape.m * shape.n
    k, total = Writer("probe_access", 1, lanes, lanes), ir.Fragment(shape, "accumulator")
    words, powers, results = k.buffer("words", "read"), k.buffer("powers", "read"), k.buffer("results", "write")
    memory, chunks = k.workgroup_memory("tile", _WORDS, size // 2), size // 4
    for at, exists in shares(k, chunks):
        with k.when(exists):
            k.write(memory, at, k.read(words, _WORDS, at))
    k.barrier()
    k.emit(ir.FragmentLoad(loaded := k.new_value(total), memory, ir.Const(ir.I32, 0), pitch))
    elements = (Expr(k, k.let("element", ir.F32, loaded, ir.Const(ir.I32, at))) for at in range(size // lanes))
    flipped = k.let("fragment", total, *((x.bitcast("u32") ^ 1).bitcast("f32").operand for x in elements))
    k.emit(ir.FragmentStore(memory, ir.Const(ir.I32, chunks), pitch, flipped))
    k.barrier()
    for at, exists in shares(k, chunks):
        with k.when(exists):
            k.write(results, at, k.read(memory, _WORDS, at + chunks))
    with k.when(k.inside(k.local_id, 1)):
        found = vector([apply("exp2", k.read(powers, ir.F32, Index(2 * at))) for at in range(len(_POWERS))])
        k.write(results, Index(chunks), found.bitcast("u32"))

    given = np.arange(size, dtype=np.uint32) << 2
    got = _run(compiler, k.finish(), (given, np.array(_POWERS, np.float32)), (size + len(_POWERS),))
    return np.array_equal(got[:size].view(np.uint32), given ^ 1) and _are_sound(got[size:])


def _are_sound(powers: Array) -> bool:
    return np.allclose(powers, [result for _, result in _POWERS], 1e-6, 1e-30, equal_nan=True)


def _fragment_layout(shape: FragmentShape, compiler: KernelCompiler) -> FragmentLayout | None:
    side, capabilities = shape.m, compiler.device.capabilities
    matrices = np.stack([np.arange(side * side).reshape(side, side), np.eye(side)])
    matrices = matrices.astype(multiplied_as(shape.element))
    count, inputs = side * side // capabilities.subgroup_size, (matrices, np.array(_POWERS, np.float32))
    found = _run(compiler, _blueprint(shape, capabilities), inputs, (2 * count + len(_POWERS), side * side // count))
    return _layout(found[:count], found[count : 2 * count], found[2 * count :, 0], side)


def _blueprint(shape: FragmentShape, capabilities: Capabilities) -> ir.Blueprint:
    """Multiplies a matrix of numbered places by the identity, and then multiplies the elements of that by it again."""
    lanes, pitch = capabilities.subgroup_size, shape.k // 8
    k = Writer(f"probe_{shape.element}", 1, lanes, lanes)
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
    is_whole = np.array_equal(np.sort(places, None), range(side * side))
    if not (_are_sound(powers) and is_whole and np.array_equal(doubled, 2 * places)):
        return None
    spots = np.stack(np.divmod(places.astype(int), side), -1)
    bits = np.arange(places.shape[1].bit_length() - 1)
    steps = spots[0, 1 << bits] - spots[0, 0]
    expected = spots[:, :1] + (np.arange(places.shape[1])[:, None] >> bits & 1) @ steps
    if not np.array_equal(spots, expected) or steps.all(1).any() or (steps < 0).any():
        return None
    return FragmentLayout(*(tuple((int(row), int(column)) for row, column in each) for each in (steps, spots[:, 0])))
