"""How fusion differs where there are matrix units. Each case has its kernels counted, and is checked in float64."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import relative_error
from tileweld import kernels
from tileweld.compiler import driver
from tileweld.conformance.switches import switched
from tileweld.model.programs import program_of

RANDOM = np.random.default_rng(0)


def drawn(*shape, dtype=np.float16):
    return (RANDOM.standard_normal(shape) / np.sqrt(shape[0] if len(shape) == 2 else 1)).astype(dtype)


@pytest.fixture(scope="module")
def device():
    found = tw.devices("vulkan-direct")[0]
    assert found.capabilities.fragments
    return found.with_capabilities(switched(found.capabilities, "gpu"))


def check(device, build, x, wants, number=0, **options):
    """Gives the groups that ran, each with the schedule of that number among its kinds and sizes."""
    graph = tw.Graph()
    for at, y in enumerate(build(graph.input("x", x.shape, x.dtype), graph)):
        graph.output(str(at), y)

    def scheduler(plan, device):
        offered = (kernels.schedules(group.body, device.capabilities) for group in plan.groups)
        return [some[number % len(some)] for some in offered]

    with program_of(graph, device, scheduler=scheduler, **options) as program:
        for got, want in zip(program.run({"x": x}).values(), wants, strict=True):
            assert relative_error(got, want) < (2e-3 if x.dtype == np.float16 or options else 1e-5)
        return driver.plan_of(program).groups


def wide(*arrays):
    return [each.astype(np.float64) for each in arrays]


def normalized(x, centred):
    x = x - centred * x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("dtype", "number", "rows", "branches"),
    [
        (np.float16, 0, 37, [4]),
        pytest.param(np.float16, 17, 37, [4], marks=pytest.mark.full),
        (np.float32, 0, 261, [1, 3]),
    ],
)
def test_products_of_the_same_rows_share_a_kernel(device, dtype, number, rows, branches):
    x, *weights = drawn(1, rows, 40, dtype=dtype), *(drawn(40, n, dtype=dtype) for n in (48, 48, 21, 8))
    a, b, c, d = (wide(x)[0] @ each for each in wide(*weights))

    def build(x, g):
        a, b, c, d = (x @ g.constant(each) for each in weights)
        return tw.relu(a), b + 1, c, d

    groups = check(device, build, x, (np.maximum(a, 0), b + 1, c, d), number)
    assert sorted(len(group.body.branches) for group in groups) == branches


def test_weights_that_float16_cannot_hold_keep_a_shared_kernel_wide(device):
    x, *weights = (drawn(*shape, dtype=np.float32) for shape in ((1, 37, 40), (40, 24), (40, 24)))
    weights[1] *= np.float32(1e-12)
    weights[1][0, 0] = 1e9
    wants = [wide(x)[0] @ each for each in wide(*weights)]
    groups = check(device, lambda x, g: [x @ g.constant(each) for each in weights], x, wants, precision="float16")
    assert not any(group.body.half for group in groups if len(group.body.branches) > 1)


@pytest.mark.parametrize("options", [{}, {"precision": "float16"}])
def test_a_deep_narrow_product_is_split_and_the_norm_adds_its_parts(device, options):
    dtype = np.float32 if options else np.float16
    x, w = drawn(1, 19, 2048, dtype=dtype), drawn(2048, 22, dtype=dtype)
    want = normalized(np.matmul(*wide(x, w)), True)
    product, _ = check(device, lambda x, g: [tw.layer_norm(x @ g.constant(w))], x, [want], **options)
    assert product.body.root.op.splits == 4 and product.body.write_types == (np.float32,)


def test_a_product_before_a_spelled_out_norm_writes_one_narrow_tensor(device):
    x, w = drawn(1, 19, 40), drawn(40, 40)

    def build(x, g):
        y = tw.cast(x @ g.constant(w) + x, "float32")
        return [y * tw.rsqrt(tw.mean(y * y, -1, keepdims=True) + 1e-5)]

    product, _ = check(device, build, x, [normalized(np.matmul(*wide(x, w)) + x, False)])
    assert product.body.write_types == (np.float16,)


@pytest.mark.parametrize("number", [0, 4])
@pytest.mark.parametrize(("depth", "centred", "dtype"), [(200, False, np.float16), (1031, True, np.float32)])
def test_products_of_one_row_normalize_it_themselves(device, depth, centred, dtype, number):
    x, scale = drawn(1, 1, depth, dtype=dtype) + 1, drawn(depth, dtype=dtype)
    weights = [drawn(depth, n, dtype=dtype) for n in (37, 37, 10)]
    a, b, c = (normalized(wide(x)[0], centred) * scale @ each for each in wide(*weights))

    def build(x, g):
        y = (tw.layer_norm if centred else tw.rms_norm)(x, g.constant(scale), epsilon=1e-5)
        a, b, c = (y @ g.constant(each) for each in weights)
        return a * b, c

    (group,) = check(device, build, x, (a * b, c), number)
    assert len(group.body.statistics) == 1 + centred


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("switch", ["native", "no-layout"])
@pytest.mark.parametrize("number", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 120, 7))])
def test_a_gate_is_one_kernel(device, switch, number):
    x, a, b = drawn(37, 40), drawn(40, 76), drawn(40, 76)
    want = silu(np.matmul(*wide(x, a))) * np.matmul(*wide(x, b))
    device = device.with_capabilities(switched(device.capabilities, switch))

    def build(x, g):
        gate = x @ g.constant(a)
        return [gate * tw.sigmoid(gate) * (x @ g.constant(b))]

    (group,) = check(device, build, x, [want], number)
    assert kernels.default_schedule(group.body, device.capabilities).kind == "fragments"


@pytest.mark.parametrize("is_returned", [False, True])
def test_the_halves_of_a_product_are_a_gate_unless_the_whole_is_needed(device, is_returned):
    x, w, bias = drawn(2, 19, 24), drawn(24, 80), drawn(80)
    whole = np.matmul(*wide(x, w)) + bias

    def build(x, g):
        y = tw.reshape(tw.reshape(x, (38, 24)) @ g.constant(w) + g.constant(bias), (2, 19, 80))
        return [y[..., :40] * tw.tanh(y[..., 40:]), y][: 1 + is_returned]

    wants = [whole[..., :40] * np.tanh(whole[..., 40:]), whole][: 1 + is_returned]
    assert len(check(device, build, x, wants)) == 1 + is_returned


def test_patches_of_an_image_are_read_as_whole_vectors(device, monkeypatch):
    monkeypatch.setattr("tileweld.fusion.prepare.alignment._MIN_PRODUCTS", 0)
    x, w = drawn(2, 3, 9, 16), drawn(256, 4, 8, 3)
    patches = wide(x)[0][:, :, :8].reshape(2, 3, 2, 4, 2, 8)
    want = np.einsum("ncyixj,oijc->nyxo", patches, w)
    groups = check(
        device, lambda x, g: [tw.conv2d(tw.permute(x, (0, 2, 3, 1)), g.constant(w), stride=(4, 8))], x, [want]
    )
    assert groups[-1].body.root.inputs[0].shape == (2, 9, 2, 24)


def test_a_cache_that_is_returned_is_written_once(device):
    x, past = drawn(1, 3, 2, 8), drawn(1, 2, 30, 8)
    present = np.concatenate([past, x.transpose(0, 2, 1, 3)], 2)
    q, k = wide(x.transpose(0, 2, 1, 3).repeat(2, 1), present.repeat(2, 1))

    def build(x, g):
        new = tw.permute(x, (0, 2, 1, 3))
        present = tw.concat([g.constant(past), new], 2)
        q, k = (
            tw.reshape(tw.broadcast_to(tw.reshape(y, (2, 1, -1, 8)), (2, 2, y.shape[2], 8)), (1, 4, -1, 8))
            for y in (new, present)
        )
        return q @ tw.permute(k, (0, 1, 3, 2)), present

    assert len(check(device, build, x, (q @ k.swapaxes(2, 3), present))) == 2


def test_a_residual_stream_of_float16_is_not_stored_as_float32(device):
    x, a, b = drawn(1, 37, 40), drawn(40, 40), drawn(40, 40)
    stream = wide(x)[0] @ wide(a)[0]

    def build(x, g):
        stream = x @ g.constant(a)
        return [
            tw.cast(tw.cast(stream, "float32") + tw.cast(tw.layer_norm(stream) @ g.constant(b), "float32"), x.dtype)
        ]

    groups = check(device, build, x, [stream + normalized(stream, True) @ wide(b)[0]])
    assert [group.body.write_types for group in groups] == [(np.float16,)] * 3


def test_a_transposed_table_that_all_heads_share_is_copied_once(device):
    x = drawn(33, 127, 131)

    def build(x, g):
        return [x * tw.permute(tw.reshape(tw.cos(x[0]), (131, 127)), (1, 0))]

    groups = check(device, build, x, [wide(x)[0] * np.cos(wide(x)[0][0]).reshape(131, 127).T])
    assert [group.writes[0].shape[-2:] for group in groups] == [(127, 131)] * 2


@pytest.mark.parametrize(
    ("dtype", "resident"),
    [(np.float16, False), (np.float16, True), pytest.param(np.float32, False, marks=pytest.mark.full)],
)
def test_a_deep_convolution_of_few_pixels_is_split_by_channel(device, dtype, resident):
    x, filters, graph = drawn(1, 5, 7, 640, dtype=dtype), drawn(11, 3, 3, 640, dtype=dtype) / 64, tw.Graph()
    # The first and the last share of the sum cancel, so partial sums in float16 would show.
    x[..., :128] = x[..., -128:] = x[..., :128] * 64
    filters[..., -128:] = -filters[..., :128]
    x, filters = (each.astype(np.float16).astype(dtype) for each in (x, filters))
    graph._resident = resident
    weights = graph.input("w", filters.shape, dtype) if resident else graph.constant(filters)
    graph.output("y", tw.relu(tw.conv2d(graph.input("x", x.shape, dtype), weights, stride=2, padding=1)))
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    want = np.maximum(np.einsum("nyxcij,oijc->nyxo", *wide(patches[:, ::2, ::2], filters)), 0)
    with tw.compile(graph, device=device, precision="float16" if dtype == np.float32 else None) as program:
        assert relative_error(program.run({"x": x} | ({"w": filters} if resident else {}))["y"], want) < 1e-3
        assert driver.plan_of(program).groups[-2].body.root.op.groups == 5
