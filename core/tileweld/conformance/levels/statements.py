"""Memory accesses, control flow and the grid: what even a minimal backend must get right."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.ir import F32, I32, U32, Scalar, Type
from tileweld.blueprint.writer import Writer
from tileweld.conformance.case import Case
from tileweld.conformance.levels.operations import DTYPES
from tileweld.conformance.trial import Trial
from tileweld.graph.tensor import Array

_NUMBERS: tuple[Scalar, ...] = ("f32", "i32", "u32")


def _move(trial: Trial, storing: bool) -> None:
    """Vectors go in one order and come in another, and an index counts whole vectors."""
    count, types = 37, [Type(scalar, lanes) for lanes in (16, 8, 4, 2, 1) for scalar in _NUMBERS]
    k = Writer("store" if storing else "load", count)
    source, target = k.buffer("source", "read"), k.buffer("target", "write")
    parts: list[Array] = []
    wanted, shuffled = [], k.group_id * 5 % count
    for type_ in types:
        first = sum(part.size for part in parts) // type_.lanes
        here, there = (k.group_id, shuffled) if storing else (shuffled, k.group_id)
        k.write(target, there + first, k.read(source, type_, here + first))
        parts.append(trial.values((count, type_.lanes), DTYPES[type_.scalar]).view(np.uint32))
        order = np.arange(count) * 5 % count
        wanted.append(parts[-1][np.argsort(order) if storing else order])
    values, want = (np.concatenate(arrays, axis=None) for arrays in (parts, wanted))
    outcome = trial.launch(k.finish(), [values, want])
    trial.check("The copy", outcome.arrays[1], want, outcome.source)


def _narrow_load(trial: Trial, bits: int) -> None:
    values = trial.values((203,), f"uint{bits}")
    k = Writer("narrow_load", len(values))
    value = k.read(k.buffer("narrow", "read"), U32, k.group_id, bits)
    k.write(k.buffer("words", "write"), k.group_id, value)
    outcome = trial.launch(k.finish(), [values, values.astype(np.uint32)])
    trial.check("The widened elements", outcome.arrays[1], values, outcome.source)


def _narrow_store(trial: Trial, bits: int) -> None:
    """Other invocations write most of the rest of each word, and what none writes must stay."""
    workgroup, groups = min(trial.capabilities.max_workgroup, 16), 257
    words, before = trial.values((workgroup * groups,), "uint32"), trial.values((workgroup * groups,), f"uint{bits}")
    k = Writer("narrow_store", groups, workgroup)
    source, target = k.buffer("words", "read"), k.buffer("narrow", "update")
    at = k.local_id * groups + k.group_id
    with k.when(k.value(at % 5).ne(0)):
        k.write(target, at, k.read(source, U32, at), bits)
    outcome = trial.launch(k.finish(), [words, before])
    want = np.where(np.arange(len(words)) % 5, words.astype(before.dtype), before)
    trial.check("The narrow elements", outcome.arrays[1], want, outcome.source)


def _aliasing(trial: Trial) -> None:
    """A buffer is untyped: a load sees an earlier store of another type or width."""
    values = trial.values((19, 4))
    k = Writer("aliasing", len(values))
    data, seen = k.buffer("data", "update"), k.buffer("seen", "write")
    old = k.read(data, U32, k.group_id * 4 + 1)
    k.write(data, k.group_id, k.read(data, Type("f32", 4), k.group_id) * 2.0)
    k.write(seen, k.group_id, k.read(data, U32, k.group_id * 4 + 1) - old)
    outcome = trial.launch(k.finish(), [values, np.empty(len(values), np.uint32)])
    trial.check("The doubled floats", outcome.arrays[0], values * 2, outcome.source)
    trial.check("The change in their bits", outcome.arrays[1], np.full(len(values), 1 << 23), outcome.source)


def _atomic(trial: Trial, op: str) -> None:
    """Thirty invocations each change one bit of every word."""
    workgroup, size = min(trial.capabilities.max_workgroup, 2), 4099
    before = trial.values((size,), "uint32")
    k = Writer(f"atomic_{op}", 30 // workgroup, workgroup)
    words = k.buffer("words", "update")
    bit = 1 << k.value(k.group_id * workgroup + k.local_id + 1).bitcast("u32")
    with k.loop(size) as at:
        k.emit(
            ir.Atomic("or" if op == "or" else "and", words, k.value(at).operand, (bit if op == "or" else ~bit).operand)
        )
    outcome = trial.launch(k.finish(), [before])
    trial.check(
        "The words", outcome.arrays[0], before | 0x7FFFFFFE if op == "or" else before & 0x80000001, outcome.source
    )


def _variables(trial: Trial) -> None:
    """A read is a snapshot, and a declaration sets its variable each time that it is reached."""
    values = trial.values((23, 4), "uint32")
    k = Writer("variables", len(values))
    data = k.buffer("data", "update")
    start = k.read(data, Type("u32", 4), k.group_id)
    older, newer = k.variable(k.constant(1, "u32", 4), "older"), k.variable(start, "newer")
    odd = k.variable(k.constant(False, "bool"), "odd")
    with k.loop(7):
        fresh = k.variable(k.constant(3, "u32", 4), "fresh")
        a, b = older.get(), newer.get()
        fresh.set(fresh.get() + a)
        newer.set(fresh.get() + b)
        older.set(b)
        odd.set(~odd.get())
    k.write(data, k.group_id, k.select(odd.get(), older.get() ^ newer.get(), 0))
    outcome = trial.launch(k.finish(), [values])
    previous, latest = np.ones_like(values), values
    for _ in range(7):
        previous, latest = latest, previous + latest + 3
    trial.check("The recurrence", outcome.arrays[0], previous ^ latest, outcome.source)


def _loops(trial: Trial) -> None:
    """The hash depends on the order of the iterations."""
    longest = min(70_000, trial.capabilities.max_iterations - 100) if trial.capabilities.max_iterations else 70_000
    trial.note_input(np.array(longest))
    k = Writer("loops", 3)
    total = k.variable(k.value(k.group_id).bitcast("u32"), "total")
    with k.loop(5) as outer, k.loop(3, unroll=True) as inner:
        total.set(total.get() * 31 + k.value(outer * 3 + inner).bitcast("u32"))
    with k.block() as never:
        total.set(k.constant(0, "u32"))
    k.emit(ir.For(k.new_value(I32), 0, tuple(never)))
    with k.loop(longest) as step:
        total.set(total.get() * 31 + k.value(step).bitcast("u32"))
    k.write(k.buffer("hashes", "write"), k.group_id, total.get())
    outcome = trial.launch(k.finish(), [np.empty(3, np.uint32)])
    want = [0, 1, 2]
    for number in itertools.chain(range(15), range(longest)):
        want = [(each * 31 + number) % 2**32 for each in want]
    with trial.hinting(
        f"One loop has {longest:,} iterations. If the driver cuts long ones short, state max_iterations"
    ):
        trial.check("The hashes", outcome.arrays[0], np.array(want), outcome.source)


def _branches(trial: Trial) -> None:
    """Neighbouring invocations go different ways, and the last ones must not store at all."""
    workgroup, values = min(trial.capabilities.max_workgroup, 8), trial.values((101,))
    k = Writer("branches", 120 // workgroup + 1, workgroup)
    data, at = k.buffer("data", "update"), k.group_id * workgroup + k.local_id
    with k.when(k.inside(at, len(values))):
        x = k.read(data, F32, at)
        result = k.variable(x, "result")
        with k.when(x < 0.0):
            with k.when(x < -1.0):
                result.set(x * 2.0)
            with k.otherwise():
                result.set(x * 4.0)
        with k.otherwise(), k.when(x > 1.0):
            result.set(-x)
        k.write(data, at, result.get())
    outcome = trial.launch(k.finish(), [values])
    want = values * np.select([values < -1, values < 0, values > 1], [2, 4, -1], 1)
    trial.check("The results", outcome.arrays[0], want, outcome.source, [values])


def _position(trial: Trial, op: str) -> None:
    workgroup = {"local_id": trial.capabilities.max_workgroup}.get(op, min(trial.capabilities.max_workgroup, 3))
    columns, rows = 7, 5
    k = Writer(op, columns, workgroup)
    row = k.index(Expr(k, k.let("group_y", I32)), 0, rows - 1)
    at = (row * columns + k.group_id) * workgroup + k.local_id
    k.write(k.buffer("positions", "write"), at, Expr(k, k.let(op, I32)))
    want = np.indices((rows, columns, workgroup), np.int32)[("group_y", "group_x", "local_id").index(op)]
    outcome = trial.launch(replace(k.finish(), grid=(columns, rows)), [want])
    trial.check(op, outcome.arrays[0], want, outcome.source)


def _long_grid(trial: Trial) -> None:
    """More workgroups than Vulkan promises along an axis."""
    want = np.arange(140_003, dtype=np.int32)
    k = Writer("long_grid", len(want))
    k.write(k.buffer("numbers", "write"), k.group_id, k.value(k.group_id))
    outcome = trial.launch(k.finish(), [want])
    trial.check("The workgroups' numbers", outcome.arrays[0], want, outcome.source)


def _many_buffers(trial: Trial) -> None:
    arrays = [trial.values((5,), "uint32") for _ in range(min(trial.capabilities.max_buffers, 64) - 1)]
    k = Writer("many_buffers", 5)
    total, want = k.constant(0, "u32"), np.zeros(5, np.uint32)
    for array in arrays:
        total, want = total * 31 + k.read(k.buffer("x", "read"), U32, k.group_id), want * 31 + array
    k.write(k.buffer("hashes", "write"), k.group_id, total)
    outcome = trial.launch(k.finish(), [*arrays, want])
    trial.check("The hashes", outcome.arrays[len(arrays)], want, outcome.source)


def cases() -> Iterator[Case]:
    yield Case("instruction/load", partial(_move, storing=False))
    yield Case("instruction/store", partial(_move, storing=True))
    yield Case("instruction/store/aliasing", _aliasing)
    for bits in (8, 16):
        yield Case(f"instruction/load/u{bits}", partial(_narrow_load, bits=bits))
        yield Case(f"instruction/store/u{bits}", partial(_narrow_store, bits=bits))
    for op in ("and", "or"):
        yield Case(f"instruction/atomic/{op}", partial(_atomic, op=op))
    yield Case("instruction/variable", _variables)
    yield Case("instruction/for", _loops)
    yield Case("instruction/if", _branches)
    for op in ("local_id", "group_x", "group_y"):
        yield Case(f"instruction/{op}", partial(_position, op=op))
    yield Case("instruction/long_grid", _long_grid)
    yield Case("instruction/many_buffers", _many_buffers)
