"""Instructions by which invocations work together: workgroup memory, barriers, shuffles, copies and fragments."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, get_args

import numpy as np

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr, apply
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import F32, I32, U32, Scalar, Type
from tileweld.blueprint.writer import Writer
from tileweld.compiler.probe import warpgroup_trial
from tileweld.conformance.bounds import ULP, bilinear, exact
from tileweld.conformance.case import Case
from tileweld.conformance.guard import poison
from tileweld.conformance.levels.operations import DTYPES
from tileweld.conformance.trial import Trial, as_bytes
from tileweld.dtypes import FLOAT16, MATRIX_FLOATS, MatrixElement, multiplied_as
from tileweld.graph.tensor import Array

_WORDS = Type("u32", 4)


def _workgroup(trial: Trial, bytes_each: int) -> int:
    """The largest power of two, up to 128, for which each invocation can have that much workgroup memory."""
    most = min(trial.capabilities.max_workgroup, trial.capabilities.workgroup_memory // bytes_each, 128)
    trial.needs(most > 1, "workgroups")
    return 1 << most.bit_length() - 1


def _shared(trial: Trial) -> None:
    """Several arrays of several types, read by whole elements and by single lanes."""
    types = [F32, Type("i32", 2), Type("f32", 4), _WORDS]
    size = _workgroup(trial, 64)
    k = Writer("shared", 3, size)
    source, target = k.buffer("source", "read"), k.buffer("target", "write")
    memories = [k.workgroup_memory("tile", type_, size) for type_ in types]
    values = trial.values((len(types), 3, size, 4)).view(np.uint32)
    own, opposite = k.group_id * size + k.local_id, k.local_id * -1 + (size - 1)
    for number, memory in enumerate(memories):
        value = k.read(source, memory.type, (own + number * 3 * size) * (4 // memory.type.lanes))
        if memory.type == _WORDS:
            for lane in range(4):
                k.write(memory, k.local_id * 4 + lane, value[lane])
        else:
            k.write(memory, k.local_id, value)
    k.barrier()
    for number, memory in enumerate(memories):
        scalar, lanes = memory.type
        first = (own + number * 3 * size) * 2
        k.write(target, first, k.read(memory, memory.type, opposite)[lanes - 1])
        k.write(target, first + 1, k.read(memory, Type(scalar), opposite * lanes))
    want = np.stack([values[number, :, ::-1][..., [type_.lanes - 1, 0]] for number, type_ in enumerate(types)])
    outcome = trial.launch(k.finish(), [values, want])
    trial.check("What was read back", outcome.arrays[1], want, outcome.source)


def _all_shared(trial: Trial) -> None:
    size = _workgroup(trial, 16)
    rows = min(trial.capabilities.workgroup_memory, 2**20) // (16 * size)
    k = Writer("all_shared", 2, size)
    data, tile = k.buffer("data", "update"), k.workgroup_memory("tile", _WORDS, rows * size)
    with k.loop(rows) as row:
        k.write(tile, row * size + k.local_id, k.read(data, _WORDS, (k.group_id * rows + row) * size + k.local_id))
    k.barrier()
    with k.loop(rows) as row:
        at = row * size + k.local_id
        k.write(data, k.group_id * rows * size + at, k.read(tile, _WORDS, at * -1 + (rows * size - 1)))
    values = trial.values((2, rows * size, 4), "uint32")
    outcome = trial.launch(k.finish(), [values])
    trial.check("The reversed tiles", outcome.arrays[0], values[:, ::-1], outcome.source)


def _barrier(trial: Trial) -> None:
    """In a loop, with a partner in another subgroup, and with both orders: write then read, and read then write."""
    size, groups, rounds = _workgroup(trial, 4), 40, 6
    k = Writer("barrier", groups, size)
    data, tile = k.buffer("data", "update"), k.workgroup_memory("tile", U32, size)
    own = k.variable(k.read(data, U32, k.group_id * size + k.local_id), "own")
    with k.loop(rounds) as step:
        k.write(tile, k.local_id, own.get())
        k.barrier()
        own.set(own.get() * 3 + k.read(tile, U32, (k.local_id + step + size // 2) % size))
        k.barrier()
    k.write(data, k.group_id * size + k.local_id, own.get())
    want = values = trial.values((groups, size), "uint32")
    for number in range(rounds):
        want = want * 3 + np.roll(want, -number - size // 2, 1)
    outcome = trial.launch(k.finish(), [values])
    trial.check("The exchanged values", outcome.arrays[0], want, outcome.source)


def _subgroups(trial: Trial) -> tuple[int, int]:
    """The size of a subgroup, and how many of them to put in a workgroup."""
    size = trial.capabilities.subgroup_size
    trial.needs(size, "subgroups")
    return size, min(2, trial.capabilities.max_workgroup // size)


def _shuffle(trial: Trial) -> None:
    size, count = _subgroups(trial)
    masks = sorted({size - 1, *(1 << bit for bit in range(size.bit_length() - 1))})
    scalars: tuple[Scalar, ...] = ("f32", "i32", "u32")
    total = 3 * count * size
    k = Writer("shuffle_xor", 3, count * size, size)
    source, target = k.buffer("source", "read"), k.buffer("target", "write")
    at = k.group_id * count * size + k.local_id
    for row, scalar in enumerate(scalars):
        own = k.read(source, Type(scalar), at + row * total)
        for column, mask in enumerate(masks):
            other = Expr(k, k.let("shuffle_xor", own.type, own.operand, ir.Const(I32, mask)))
            k.write(target, at + (row * len(masks) + column) * total, other)
    values = np.stack([trial.values((total,), DTYPES[scalar]).view(np.uint32) for scalar in scalars])
    want = values[:, np.arange(total) ^ np.array(masks)[:, None]]
    outcome = trial.launch(k.finish(), [values, want])
    trial.check("The shuffled values", outcome.arrays[1], want, outcome.source)


def _all_reduce(trial: Trial, op: Literal["add", "min", "max"]) -> None:
    size = _workgroup(trial, 32)
    teams = [(size, 1), (2, 1), (2, size // 2), (max(2, size // 4), min(2, size // 2))]
    k = Writer(f"all_reduce_{op}", 2, size)
    source, target, at = k.buffer("source", "read"), k.buffer("target", "write"), k.group_id * size + k.local_id
    for number, (width, stride) in enumerate(teams):
        (total,) = k.all_reduce(op, [k.read(source, Type("f32", 2), at)], width, stride)
        k.write(target, at + number * 2 * size, total)
    # Whole numbers add up exactly in any order.
    values = np.rint(trial.values((2 * size, 2), scale=100))
    values[3, 0] = np.nan
    combine = getattr(np, "sum" if op == "add" else op)
    parts = [combine(values.reshape(-1, w, s, 2), 1, keepdims=True).repeat(w, 1).reshape(-1, 2) for w, s in teams]
    outcome = trial.launch(k.finish(), [values, np.stack(parts)])
    trial.check("The teams' results", outcome.arrays[1], np.stack(parts), outcome.source)


def _copy(trial: Trial) -> None:
    """Three batches in flight, one of them empty. Every third copy is not valid, and must leave zeros."""
    size = _workgroup(trial, 32)
    k = Writer("copy", 3, size)
    source, target = k.buffer("source", "read"), k.buffer("target", "write")
    tile = k.workgroup_memory("tile", _WORDS, 2 * size)
    for batch in range(2):
        k.write(tile, k.local_id + batch * size, k.constant(7, "u32", 4))
    k.barrier()
    for batch in range(2):
        slot, at = k.local_id + batch * size, (k.group_id * 2 + batch) * size + k.local_id
        k.emit(ir.Copy(tile, k.value(slot).operand, source, k.value(at).operand, k.value(at % 3).ne(0).operand))
        k.emit(ir.CopyCommit())
    k.emit(ir.CopyCommit())
    for batch in range(2):
        k.emit(ir.CopyWait(2 - batch))
        k.barrier()
        opposite = k.read(tile, _WORDS, k.local_id * -1 + (batch * size + size - 1))
        k.write(target, (k.group_id * 2 + batch) * size + k.local_id, opposite)
    k.emit(ir.CopyWait(0))
    values = trial.values((6, size, 4), "uint32")
    want = np.where(np.arange(6 * size).reshape(6, size, 1) % 3, values, 0)[:, ::-1]
    outcome = trial.launch(k.finish(), [values, want])
    trial.check("The copied tiles", outcome.arrays[1], want, outcome.source)


def _lines(matrices: Array) -> Array:
    """Lays out each line of the last axis in u32x4s, with a poisoned one to spare."""
    used = matrices.shape[-1] * matrices.itemsize
    width = (-(-used // 16) + 1) * 16
    lines = poison(matrices[..., 0].size * width).reshape(-1, width)
    lines[:, :used] = as_bytes(matrices).reshape(-1, used)
    return lines.view(np.uint32).reshape(len(lines), -1, 4)


def _each(k: Writer, length: int) -> Iterator[Index]:
    """Shares the indices below `length` among the workgroup."""
    with k.loop(-(-length // k.workgroup)) as step, k.when(k.inside(step * k.workgroup + k.local_id, length)):
        yield step * k.workgroup + k.local_id


def _multiply(trial: Trial, shape: FragmentShape, transposed: bool, made: str = "", scales: bool = False) -> None:
    """Each subgroup adds up two products of its own. The fragment of the role `made` is put together from scalars."""
    (size, count), steps, (_, rows, columns, depth) = _subgroups(trial), 2, shape
    dtype = multiplied_as(shape.element).name
    a, b = trial.values((count, steps, rows, depth), dtype), trial.values((count, steps, depth, columns), dtype)
    operands = [_lines(a), _lines(b if transposed else b.swapaxes(2, 3))]
    a = np.full_like(a, 0.75) if made == "lhs" else a  # No case can know where an element lies.
    factors = (2.0 ** trial.random.randint(-4 * scales, 4 * scales + 1, (count, rows, columns))).astype(np.float32)
    operands += [_lines(factors)] * scales
    k = Writer("mma", 1, count * size, size)
    memories = []
    for name, lines in zip(("lhs", "rhs", "factors"), operands, strict=False):
        buffer = k.buffer(name, "read")
        memories.append(k.workgroup_memory(name, _WORDS, lines.size // 4))
        for at in _each(k, lines.size // 4):
            k.write(memories[-1], at, k.read(buffer, _WORDS, at))
    k.barrier()

    sums, subgroup = ir.Fragment(shape, "accumulator"), k.local_id // size
    total = k.variable(Expr(k, ir.Const(sums, 0)), "total")
    with k.loop(steps) as step:
        lhs, rhs = k.new_value(ir.Fragment(shape, "lhs")), k.new_value(ir.Fragment(shape, "rhs"))
        for fragment, memory, lines in zip((lhs, rhs), memories, operands, strict=False):
            first = k.value((subgroup * steps + step) * (memory.length // (count * steps))).operand
            k.emit(ir.FragmentLoad(fragment, memory, first, lines.shape[1], transposed and fragment is rhs))
        share = range(rows * columns // size)
        left = k.let("fragment", lhs.type, *(k.constant(0.75, "f32").operand for _ in share)) if made == "lhs" else lhs
        product = k.let("mma", sums, left, rhs, total.get().operand)
        if made == "accumulator":
            elements = (k.let("element", F32, product, ir.Const(I32, at)) for at in share)
            product = k.let("fragment", sums, *elements)
        total.set(Expr(k, product))
    width = columns // 4
    if scales:
        place = k.value(subgroup * rows * (width + 1)).operand
        k.emit(ir.FragmentLoad(loaded := k.new_value(sums), memories[2], place, width + 1))
        total.set(Expr(k, k.let("scale", sums, total.get().operand, loaded)))
    results = k.workgroup_memory("results", _WORDS, count * rows * (width + 1))
    k.emit(ir.FragmentStore(results, k.value(subgroup * rows * (width + 1)).operand, width + 1, total.get().operand))
    k.barrier()
    target = k.buffer("products", "write")
    for at in _each(k, count * rows * width):
        k.write(target, at, k.read(results, _WORDS, at // width * (width + 1) + at % width))

    outcome = trial.launch(k.finish(), [*operands, np.empty((count, rows, columns), DTYPES[sums.element])])
    a, b = (x.astype(np.float32) if shape.element == "bf16" else x for x in (a, b))
    want = bilinear(lambda x, y: (x @ y).sum(1) * factors, exact(a), exact(b), steps * depth)
    got = outcome.arrays[len(operands)]
    trial.check(f"The products of {rows}×{depth} by {depth}×{columns}", got, want, outcome.source)


def _fragments(trial: Trial, element: str, transposed: bool = False) -> None:
    shapes = [shape for shape in trial.capabilities.fragments if shape.element == element]
    trial.needs(shapes, "matrix fragments of that type")
    for shape in shapes:
        _multiply(trial, shape, transposed)


def _needs_access(trial: Trial) -> None:
    trial.needs(trial.capabilities.fragment_access, "access to fragments")


def _made(trial: Trial, role: str) -> None:
    shape = fragment_shape(FLOAT16, trial.capabilities)
    _needs_access(trial)
    trial.needs(shape and shape.m == shape.n == shape.k, "square float16 fragments")
    assert shape is not None
    _multiply(trial, shape, False, role)


def _scaled(trial: Trial) -> None:
    shape = fragment_shape(FLOAT16, trial.capabilities)
    trial.needs(shape and trial.capabilities.fragment_scaling, "scaling of fragments")
    assert shape is not None
    _multiply(trial, shape, False, scales=True)


def _for_softmax(trial: Trial, op: str) -> None:
    _needs_access(trial)
    a, b = trial.random.uniform(-60, 16, (2, 99)).astype(np.float32)
    k = Writer(op, len(a), 1)
    x, y = (k.read(k.buffer(name, "read"), F32, k.group_id) for name in "ab")
    k.write(k.buffer("results", "write"), k.group_id, apply(op, x) if op == "exp2" else apply(op, x, y))
    outcome, powers = trial.launch(k.finish(), [a, b, np.empty_like(a)]), np.exp2(a.astype(np.float64))
    want = exact(powers).widen(0, powers * ULP * (4 + 2 * abs(a))) if op == "exp2" else exact(np.maximum(a, b))
    trial.check("The results", outcome.arrays[2], want, outcome.source)


def _squads(trial: Trial, element: MatrixElement) -> None:
    has_type = any(shape.element == element for shape in trial.capabilities.fragments)
    trial.needs(trial.capabilities.squad_memory and has_type, "squads of that type")
    blueprint, operands, want = warpgroup_trial(trial.capabilities.squad_memory, element)
    outcome = trial.launch(blueprint, [operands, want])
    trial.check("The squad's products", outcome.arrays[1], want, outcome.source)


def cases() -> Iterator[Case]:
    yield Case("instruction/shared", _shared)
    yield Case("instruction/shared/all", _all_shared)
    yield Case("instruction/barrier", _barrier)
    yield Case("instruction/shuffle_xor", _shuffle)
    for op in ("add", "min", "max"):
        yield Case(f"instruction/all_reduce/{op}", partial(_all_reduce, op=op))
    yield Case("instruction/copy", _copy)
    for element in get_args(MatrixElement):
        yield Case(f"instruction/mma/{element}", partial(_fragments, element=element))
    for element in MATRIX_FLOATS:
        yield Case(f"instruction/mma/{element}/transposed", partial(_fragments, element=element, transposed=True))
    yield Case("instruction/squad_product", partial(_squads, element="f16"))
    yield Case("instruction/squad_product/bf16", partial(_squads, element="bf16"))
    yield Case("instruction/scale", _scaled)
    yield Case("instruction/element", partial(_made, role="accumulator"))
    yield Case("instruction/fragment", partial(_made, role="lhs"))
    for op in ("exp2", "greater"):
        yield Case(f"instruction/{op}", partial(_for_softmax, op=op))
