"""The places where SPIR-V promises less than a blueprint does. The conformance suite covers each instruction."""

import subprocess
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from support.vulkan_rig import Body, add_constant, integer, real
from tileweld.plugin import (
    BOOL,
    F32,
    I32,
    U32,
    Assign,
    Atomic,
    Barrier,
    Buffer,
    Const,
    Declare,
    For,
    Fragment,
    FragmentLoad,
    FragmentShape,
    FragmentStore,
    If,
    Read,
    Shared,
    Store,
    Type,
    Variable,
)
from tileweld_vulkan.spirv import SpirvDialect, disassemble, lower

QUAD = Type("u32", 4)
RANGES = {"f16": (np.float16, -99, 99), "i8": (np.int8, -128, 128), "u8": (np.uint8, 0, 256)}
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, -1.0, 1.0, 3e38, -3e38, 2e-38, 88.7, 88.8, -87.0, -200.0, 1e4, 0.3]


def test_pack_half_rounds_every_tie_and_its_neighbours_to_even(rig):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32(SPECIALS)])
    got = rig.map("pack_half", np.uint32, values, -values).view(np.float16).reshape(-1, 2)
    with np.errstate(over="ignore"):
        want = np.stack([values, -values], axis=1).astype(np.float16)
    flushed = (got == 0) & (abs(np.stack([values, values], axis=1)) < 2.0**-14)
    assert np.array_equal(got[~flushed], want[~flushed], equal_nan=True)
    assert np.array_equal(np.signbit(got)[want == want], np.signbit(want)[want == want])


ROUTES = ["direct", "masked", "variable", "shared", "buffer"]


def round_trip(route):
    """Stores one packed value as it is, and unpacks another after taking it along a route."""
    body, x, words, y = Body(), Buffer(0, "read"), Buffer(1, "update"), Buffer(2, "write")
    shared, index = Shared(0, U32, 4), body.global_id(4)
    value = body.load(x, F32, index)
    packed = body.let("pack_half", U32, value, real(0))
    if route == "masked":
        packed = body.let("and", U32, packed, Const(U32, 0xFFFF))
    elif route == "variable":
        body.add(Declare(variable := Variable(next(body.ids), U32), packed))
        body.add(Read(packed := body.value(U32), variable))
    elif route != "direct":
        body.add(Store(memory := shared if route == "shared" else words, index, packed))
        packed = body.load(memory, U32, index)
    body.add(Store(y, index, body.let("unpack_half_low", F32, packed)))
    body.add(Store(y, body.let("add", I32, index, integer(4)), body.let("pack_half", U32, value, value)))
    return body.blueprint([x, words, y], 4, shared=[shared])


@pytest.mark.parametrize("route", ROUTES)
def test_only_a_half_that_is_unpacked_again_is_rounded_by_arithmetic(route):
    text = disassemble(lower(round_trip(route), SpirvDialect(rounds_halves=True)))
    assert (text.count("RoundEven"), text.count("OpFConvert")) == (1, 1)


@pytest.mark.parametrize("route", ROUTES)
def test_a_round_trip_through_half_is_not_optimized_away(rig, route):
    values = np.float32([1.0003, 2049, 1e5, -0.1])
    got = rig.run(round_trip(route), values, np.zeros(4, np.uint32), np.zeros(8, np.float32))
    assert got[:4].tolist() == [1, 2048, np.inf, float(np.float16(-0.1))]


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize(("op", "function"), [("exp", np.exp), ("sqrt", np.sqrt), ("rsqrt", lambda x: 1 / np.sqrt(x))])
def test_functions_hold_for_every_argument(rig, op, function, lanes):
    x = np.concatenate([SPECIALS, np.random.default_rng(0).uniform(-87, 88, 4080)]).astype(np.float32)
    got = rig.map(op, np.float32, x, lanes=lanes)
    with np.errstate(all="ignore"):
        want = function(x.astype(np.float64)).astype(np.float32)
    ordinary = np.isfinite(want) & (want != 0)
    assert np.array_equal(got[~ordinary], want[~ordinary], equal_nan=True)
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
    ulps = 4 + 2 * abs(x[ordinary]) if op == "exp" else 4
    assert np.all(abs(got[ordinary] - want[ordinary]) <= ulps * np.spacing(want[ordinary]))


def test_a_product_is_rounded_before_it_is_added(rig):
    body, x, y = Body(), Buffer(0, "read"), Buffer(1, "write")
    index = body.global_id(4)
    value = body.load(x, F32, index)
    body.add(Store(y, index, body.let("sub", F32, body.let("mul", F32, value, value), real(1))))
    values = 1 + np.arange(1, 17, dtype=np.float32) * np.float32(2**-13)
    assert np.array_equal(rig.run(body.blueprint([x, y], 4, 4), values, np.zeros_like(values)), values * values - 1)


def two_views():
    body, x, y = Body(), Buffer(0, "read", "x"), Buffer(1, "update", "y")
    body.add(Store(y, integer(0), body.load(x, Type("f32", 4), integer(0))))
    body.add(Atomic("or", y, integer(1), Const(U32, 1 << 31)))
    body.add(Store(y, integer(4), body.let("xor", U32, body.load(y, U32, integer(2)), body.load(x, U32, integer(3)))))
    return body.blueprint([x, y])


def test_views_of_a_buffer_see_each_other(rig):
    x = np.float32([1, 2, 3, 0])
    assert rig.run(two_views(), x, np.zeros(5, np.float32)).tolist() == [1, -2, 3, 0, 3]


def test_only_written_buffers_are_marked_as_aliased():
    text = disassemble(lower(two_views(), SpirvDialect()))
    assert [line.split()[1][:2] for line in text.splitlines() if line.endswith("Aliased")] == ["%y", "%y"]


def counting(*counts):
    """Nested loops that sum a hash of their passes, which a compiler can't reduce to a formula."""
    body, out = Body(), Buffer(0, "update")
    total = Variable(next(body.ids), U32, "total")
    body.add(Declare(total, body.load(out, U32, integer(0))))

    def nest(counts):
        if counts:
            with body.nested(partial(For, body.value(I32), counts[0])):
                nest(counts[1:])
        else:
            body.add(Read(value := body.value(U32), total))
            body.add(Assign(total, body.let("add", U32, body.let("mul", U32, value, Const(U32, 3)), Const(U32, 1))))

    nest(counts)
    body.add(Read(value := body.value(U32), total))
    body.add(Store(out, integer(0), value))
    return body.blueprint([out])


def test_loops_run_in_full_up_to_the_stated_limit(rig):
    limit = rig.capabilities.max_iterations or 100_000
    for counts in [(limit,), (limit // 301, 300), (0,), (1, 1)]:
        passes = int(np.prod(counts))
        want = (pow(3, passes, 2**33) - 1) // 2
        assert rig.run(counting(*counts), np.zeros(1, np.uint32))[0] == want, counts


def lanes_and_shuffles(size):
    body, out, shared = Body(), Buffer(0, "write"), Shared(0, Type("i32", 4), size // 2, "tile")
    me = body.let("local_id", I32)
    other = body.let("shuffle_xor", I32, me, integer(size - 1))
    with body.nested(partial(If, body.let("lt", BOOL, me, integer(2 * size)))):
        body.add(Store(shared, me, other))
    body.add(Barrier())
    body.add(Store(out, me, body.load(shared, I32, body.let("sub", I32, integer(2 * size - 1), me))))
    return body.blueprint([out], 2 * size, shared=[shared], subgroup_size=size)


def test_subgroups_are_runs_of_local_ids(featured):
    size = featured.capabilities.subgroup_size
    got = featured.run(lanes_and_shuffles(size), np.zeros(2 * size, np.int32))
    assert got.tolist() == [i ^ size - 1 for i in reversed(range(2 * size))]


@pytest.mark.parametrize(("op", "dtype"), [("dot4_i8", np.int8), ("dot4_u8", np.uint8)])
def test_dot4_wraps(featured, op, dtype):
    a, b, c = np.random.default_rng(1).integers(0, 2**32, (3, 64), np.uint32)
    c[:32] = [2**31 - 1, 2**32 - 1] * 16
    dots = (a.view(dtype).astype(np.int64) * b.view(dtype)).reshape(-1, 4).sum(axis=1)
    assert np.array_equal(featured.map(op, np.uint32, a, b, c), (dots + c).astype(np.uint32))


def lines_in_quads(matrix):
    """Each row in whole u32x4s, with one more of padding."""
    data = np.ascontiguousarray(matrix).view(np.uint8)
    return np.pad(data, ((0, 0), (0, -data.shape[1] % 16 + 16)), constant_values=0x3C)


def matrix_product(shape, subgroup_size, strides, transposed=False):
    """Twice a @ b, by the second subgroup, through workgroup memory in which the matrices start at element 1."""
    body, size = Body(), 2 * subgroup_size
    buffers = [Buffer(0, "read", "a"), Buffer(1, "read", "b"), Buffer(2, "write", "c")]
    counts = [shape.m * strides[0], (shape.k if transposed else shape.n) * strides[1], shape.m * strides[2]]
    tiles = [Shared(slot, QUAD, count + 1) for slot, count in enumerate(counts)]
    me = body.let("local_id", I32)

    def copy(slot):
        with body.nested(partial(For, step := body.value(I32), -(-counts[slot] // size))):
            index = body.let("add", I32, body.let("mul", I32, step, integer(size)), me)
            ends = [(buffers[slot], index), (tiles[slot], body.let("add", I32, index, integer(1)))]
            source, target = ends[:: -1 if slot == 2 else 1]
            with body.nested(partial(If, body.let("lt", BOOL, index, integer(counts[slot])))):
                body.add(Store(*target, body.load(source[0], QUAD, source[1])))

    copy(0)
    copy(1)
    body.add(Barrier())
    with body.nested(partial(If, body.let("le", BOOL, integer(subgroup_size), me))):
        total = Variable(next(body.ids), Fragment(shape, "accumulator"), "total")
        body.add(Declare(total, Const(total.type, 0)))
        with body.nested(partial(For, body.value(I32), 2, unroll=True)):
            a, b, c = (body.value(Fragment(shape, role)) for role in ("lhs", "rhs", "accumulator"))
            body.add(FragmentLoad(a, tiles[0], integer(1), strides[0]))
            body.add(FragmentLoad(b, tiles[1], integer(1), strides[1], transposed))
            body.add(Read(c, total))
            body.add(Assign(total, body.let("mma", total.type, a, b, c)))
        body.add(Read(c := body.value(total.type), total))
        body.add(FragmentStore(tiles[2], integer(1), strides[2], c))
    body.add(Barrier())
    copy(2)
    return body.blueprint(buffers, size, shared=tiles, subgroup_size=subgroup_size)


def test_every_listed_fragment_multiplies(featured):
    rng = np.random.default_rng(2)
    for shape in featured.capabilities.fragments:
        dtype, low, high = RANGES[shape.element]
        a, b = (rng.integers(low, high, size).astype(dtype) for size in [(shape.m, shape.k), (shape.k, shape.n)])
        for transposed in [False, True] if shape.element == "f16" else [False]:
            c = np.zeros((shape.m, shape.n + 4), np.float32 if shape.element == "f16" else np.int32)
            arrays = [lines_in_quads(a), lines_in_quads(b if transposed else b.T), c]
            strides = [array[0].nbytes // 16 for array in arrays]
            got = featured.run(matrix_product(shape, featured.capabilities.subgroup_size, strides, transposed), *arrays)
            assert np.array_equal(got[:, : shape.n], 2 * a.astype(np.int64) @ b.astype(np.int64)), (shape, transposed)


def test_lowering_is_deterministic_and_shows_names(rig):
    blueprint = add_constant(8, -np.inf)
    code = rig.backend.lower(blueprint, rig.info)
    assert code == rig.backend.lower(replace(blueprint), replace(rig.info))
    text = rig.backend.source(code)
    assert "OpFAdd %f32" in text and "%f32_ninf" in text and "OpDecorate %y Binding 1" in text


@pytest.mark.validators
@pytest.mark.parametrize(
    "blueprint",
    [
        add_constant(8, np.nan),
        add_constant(8, -1.1e-30),
        two_views(),
        counting(2, 3),
        lanes_and_shuffles(32),
        matrix_product(FragmentShape("f16", 16, 16, 16), 32, (3, 3, 5), transposed=True),
        matrix_product(FragmentShape("bf16", 16, 16, 16), 32, (3, 3, 5), transposed=True),
        matrix_product(FragmentShape("i8", 16, 16, 32), 32, (3, 3, 5)),
    ],
    ids=["nan", "tiny", "views", "loops", "shuffles", "matrices-f16", "matrices-bf16", "matrices-i8"],
)
def test_the_disassembly_assembles_to_the_same_module(blueprint):
    def tool(*command, data):
        return subprocess.run([*command, "-", "-o", "-"], input=data, capture_output=True, check=True).stdout

    def canonical(code):
        # Assembling numbers the ids in order of appearance.
        return tool("spirv-as", "--target-env", "vulkan1.1", data=tool("spirv-dis", "--raw-id", data=code))

    code = lower(blueprint, SpirvDialect(preserves_specials=True))
    assert tool("spirv-as", "--target-env", "vulkan1.1", data=disassemble(code).encode()) == canonical(code)
