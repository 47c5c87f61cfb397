"""What the onnx package's node tests leave out, and ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node, onnxruntime_run
from support.sweeps import always_on
from tileweld import fusion
from tileweld.plugin import Capabilities

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


class Fixed:
    """An initializer."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


def case(op_type, *operands, results=1, opset=21, **attributes):
    names = ["_" if x is None else f"in{at}" for at, x in enumerate(operands)]
    outputs = results if isinstance(results, str) else " ".join(f"out{at}" for at in range(results))
    domain = "com.microsoft" if op_type.startswith(".") else ""
    made = node(op_type.lstrip("."), " ".join(names), outputs, domain=domain, **attributes)
    made.output[:] = [name.strip("_") for name in made.output]
    given = {name: x for name, x in zip(names, operands, strict=True) if x is not None}
    feeds = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Fixed)}
    fixed = {name: x.value for name, x in given.items() if isinstance(x, Fixed)}
    return model([made], feeds, fixed, " ".join(filter(None, made.output)), opset, **{"com.microsoft": 1}), feeds


def recurrent(op_type, gates, *more, steps=7, **attributes):
    weights = (Fixed(normal(2, gates * 5, n) / 2) for n in (4, 5))
    operands = (
        normal(steps, 3, 4),
        *weights,
        Fixed(normal(2, gates * 10)),
        np.int32([steps, 2, 5]),
        normal(2, 3, 5),
        *more,
    )
    return case(op_type, *operands, results=2 + (gates == 4), hidden_size=5, direction="bidirectional", **attributes)


def grouped(length, past, lengths, *more, **attributes):
    caches = (normal(len(lengths), 2, past, 16) for _ in "kv")
    operands = (*(normal(len(lengths), length, 16 * n) for n in (4, 2, 2)), *caches, np.int32(lengths) - 1)
    return case(
        ".GroupQueryAttention",
        *operands,
        np.int32(max(lengths)),
        *more,
        results=3,
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )


def scaled(scale=0.03, zero=121):
    return Fixed(scale, np.float32), Fixed(zero, np.uint8)


def n_bits(bits, *zeros):
    weights = Fixed(codes(13, 3, 4 * bits)), Fixed(abs(normal(13, 3)) / 2**bits)
    return case(".MatMulNBits", normal(2, 3, 77), *weights, *map(Fixed, zeros), K=77, N=13, bits=bits, block_size=32)


U32 = codes(2, 40, dtype=np.uint32) >> rng.integers(0, 3, (2, 40)).astype(np.uint32) ** 3
ANGLES, MASK = normal(20, 8), (np.arange(7) < [[7], [4]]).astype(np.int32)
ROIS = np.float32([[0, 1.5, 2, 9, 7.2], [1, -2, 0, 4, 12], [1, 3, 3, 3, 3]])
CASES = {
    "AffineGrid of one image": case("AffineGrid", normal(1, 2, 3), Fixed([1, 1, 3, 5])),
    "AffineGrid 3-D": case("AffineGrid", normal(2, 3, 4), Fixed([2, 1, 3, 2, 5]), align_corners=1),
    "LSTM": recurrent("LSTM", 4, normal(2, 3, 5), Fixed(normal(2, 15))),
    "LSTM coupled": recurrent("LSTM", 4, input_forget=1, clip=0.7),
    "GRU": recurrent("GRU", 3),
    "GRU as PyTorch's": recurrent("GRU", 3, linear_before_reset=1),
    "RNN": recurrent("RNN", 1, activations=["Relu", "Tanh"]),
    "Conv 3-D": case(
        "Conv",
        normal(2, 4, 7, 6, 5),
        Fixed(normal(6, 2, 3, 2, 3)),
        normal(6),
        group=2,
        pads=[1, 0, 2, 2, 1, 0],
        strides=[2, 1, 2],
        dilations=[2, 1, 1],
    ),
    "ConvTranspose 3-D": case(
        "ConvTranspose",
        normal(2, 4, 3, 4, 2),
        normal(4, 3, 3, 2, 2),
        group=2,
        pads=[1, 0, 0, 0, 1, 0],
        strides=[2, 1, 2],
        output_padding=[1, 0, 0],
    ),
    "ConvInteger 3-D": case("ConvInteger", codes(1, 2, 4, 3, 3), codes(3, 2, 2, 2, 2), np.uint8(9), pads=[1] * 6),
    "MaxPool's indices": case(
        "MaxPool", normal(2, 3, 7, 6), results=2, kernel_shape=[3, 2], pads=[1, 1, 1, 0], strides=[2, 2], ceil_mode=1
    ),
    "STFT": case("STFT", normal(2, 90, 1), Fixed(7), normal(20)),
    "Det": case("Det", normal(3, 5, 5)),
    "MaxRoiPool": case("MaxRoiPool", normal(2, 3, 9, 11), ROIS, pooled_shape=[2, 3]),
    **{
        f"RoiAlign {mode}": case(
            "RoiAlign",
            normal(2, 3, 9, 11),
            ROIS[:, 1:].copy(),
            np.int64([0, 1, 1]),
            output_height=2,
            output_width=3,
            mode=mode,
        )
        for mode in ("avg", "max")
    },
    **{
        f"GridSample {mode} {border}": case(
            "GridSample", normal(2, 3, 5, 6), normal(2, 4, 7, 2), mode=mode, padding_mode=border
        )
        for mode, border in (("linear", "reflection"), ("cubic", "zeros"), ("nearest", "border"))
    },
    "GroupNormalization": case("GroupNormalization", normal(2, 6, 5), normal(6), normal(6), num_groups=3),
    "Softsign before it was a function": case("Softsign", normal(5), opset=11),
    "uint32 Mod": case("Mod", U32[0], U32[1]),
    "uint32 Max": case("Max", U32[0], U32[1]),
    "uint32 BitShift": case("BitShift", U32[0], U32[1] % 32, direction="RIGHT"),
    "uint32 to float": case("Cast", U32, to=1),
    "float to uint32": case("Cast", U32.astype(np.float32) * np.float32(0.99), to=12),
    "int16 wraps": case("Cast", codes(30, dtype=np.int32), to=5),
    "Attention": case(
        ".Attention", normal(2, 7, 12), normal(12, 36) / 3, normal(36), MASK, None, normal(1, 3, 7, 7), num_heads=3
    ),
    "Attention with a past": case(
        ".Attention",
        normal(2, 3, 12),
        normal(12, 36) / 3,
        normal(36),
        np.int32([7, 6]),
        normal(2, 2, 3, 4, 4),
        results=2,
        num_heads=3,
        unidirectional=1,
    ),
    "MultiHeadAttention": case(
        ".MultiHeadAttention", normal(2, 5, 12), normal(2, 7, 12), normal(2, 7, 6), normal(30), MASK, num_heads=3
    ),
    "MultiHeadAttention with a past": case(
        ".MultiHeadAttention",
        *(normal(2, 3, 12) for _ in "qkv"),
        None,
        None,
        None,
        normal(2, 3, 4, 4),
        normal(2, 3, 4, 4),
        results=3,
        num_heads=3,
        unidirectional=1,
    ),
    "GroupQueryAttention of a prompt": grouped(
        6, 0, [6, 6], np.cos(ANGLES), np.sin(ANGLES), do_rotary=1, local_window_size=3
    ),
    "GroupQueryAttention of a token": grouped(
        1, 5, [6, 6], np.cos(ANGLES), np.sin(ANGLES), do_rotary=1, rotary_interleaved=1, softcap=2.0
    ),
    "GroupQueryAttention of more": grouped(3, 4, [7], smooth_softmax=1),
    "RotaryEmbedding": case(".RotaryEmbedding", normal(2, 5, 32), np.int64([3]), np.cos(ANGLES), np.sin(ANGLES)),
    "RotaryEmbedding of a part": case(
        ".RotaryEmbedding",
        normal(2, 3, 5, 20),
        rng.integers(0, 20, (2, 5)),
        np.cos(ANGLES),
        np.sin(ANGLES),
        interleaved=1,
        rotary_embedding_dim=16,
        num_heads=3,
    ),
    "EmbedLayerNormalization": case(
        ".EmbedLayerNormalization",
        np.int32(rng.integers(0, 9, (2, 7))),
        MASK,
        normal(9, 6),
        normal(8, 6),
        normal(2, 6),
        normal(6),
        normal(6),
        MASK,
        results=3,
    ),
    "SkipLayerNormalization": case(
        ".SkipLayerNormalization",
        normal(2, 3, 6),
        normal(2, 3, 6),
        normal(6),
        normal(6),
        normal(6),
        results="y _ _ sum",
    ),
    "SkipSimplifiedLayerNormalization": case(
        ".SkipSimplifiedLayerNormalization", normal(2, 3, 6), normal(2, 3, 6), normal(6), normal(6), results="y _ _ sum"
    ),
    "SimplifiedLayerNormalization": case("SimplifiedLayerNormalization", normal(2, 3, 6), normal(6)),
    **{name: case(f".{name}", normal(3, 5), normal(5)) for name in ("BiasGelu", "FastGelu")},
    **{name: case(f".{name}", normal(3, 5)) for name in ("Gelu", "QuickGelu")},
    "FusedMatMul": case(".FusedMatMul", normal(5, 2, 3), normal(2, 4, 5), alpha=0.3, transA=1, transB=1, transBatchA=1),
    "FusedGemm": case(
        ".FusedGemm", normal(3, 5), normal(5, 4), normal(4), activation="LeakyRelu", activation_alpha=0.3
    ),
    "FusedConv": case(
        ".FusedConv",
        normal(1, 2, 5, 5),
        normal(3, 2, 3, 3),
        normal(3),
        normal(1, 3, 3, 3),
        activation="Clip",
        activation_params=[-1.0, 2.0],
    ),
    "MatMulNBits": n_bits(4),
    "MatMulNBits with zeros": n_bits(4, codes(13, 2)),
    "MatMulNBits of bytes": n_bits(8, codes(13, 3)),
    "GatherBlockQuantized": case(
        ".GatherBlockQuantized",
        Fixed(codes(9, 24)),
        np.int64([[8, -2]]),
        Fixed(normal(9, 3)),
        Fixed(codes(9, 2)),
        block_size=16,
    ),
    "DequantizeLinear by column": case(
        "DequantizeLinear", Fixed(codes(67, 70, dtype=np.int8)), Fixed(normal(70)), Fixed(codes(70, dtype=np.int8))
    ),
    "DequantizeLinear by block": case(
        "DequantizeLinear", Fixed(codes(67, 70)), Fixed(normal(5, 70)), Fixed(codes(5, 70)), axis=0, block_size=16
    ),
    "QGemm": case(
        ".QGemm", codes(3, 9), *scaled(), codes(4, 9), *scaled(), np.int32([9, -800, 7, 0]), *scaled(0.3), transB=1
    ),
    "MatMulIntegerToFloat": case(
        ".MatMulIntegerToFloat",
        codes(3, 9),
        codes(9, 4),
        np.float32([0.01]),
        normal(4) / 50,
        np.uint8([3]),
        codes(4),
        normal(4),
    ),
    "DynamicQuantizeMatMul": case(
        ".DynamicQuantizeMatMul", normal(3, 9), codes(9, 4), np.float32([0.01]), np.uint8([130])
    ),
    **{
        n: case(f".{n}", codes(3, 9), *scaled(), codes(9), *scaled(0.0217), *scaled(0.0713))
        for n in ("QLinearAdd", "QLinearMul")
    },
    **{
        name: case(f".{name}", codes(2, 3, 5, 5), *scaled(), *scaled(0.0113, 40), **attributes)
        for name, attributes in {
            "QLinearSigmoid": {},
            "QLinearLeakyRelu": {"alpha": 0.2},
            "QLinearGlobalAveragePool": {"channels_last": 1},
            "QLinearAveragePool": {"kernel_shape": [3, 2]},
        }.items()
    },
    "QLinearConcat": case(".QLinearConcat", *scaled(), codes(2, 3), *scaled(0.0217), codes(2, 4), *scaled(), axis=1),
}


@pytest.mark.parametrize("name", CASES)
@always_on("vulkan-direct")
def test_agrees_with_onnx_runtime(backend, name):
    proto, feeds = CASES[name]
    want = onnxruntime_run(proto, feeds)
    with tw.load(proto, backend) as loaded:
        got = loaded.run(feeds)
    for output, array in want.items():
        assert (got[output].dtype, got[output].shape) == (array.dtype, array.shape)
        np.testing.assert_allclose(got[output], array, *((1e-4, 1e-4) if array.dtype.kind == "f" else (0, 0)))


@pytest.mark.parametrize("length", [600, 263])
def test_long_fourier_transforms(length):
    """ONNX Runtime's own are too coarse to judge them."""
    proto, feeds = case("DFT", x := normal(2, length, 2) / np.float32(length**0.5), opset=17)
    got = tw.load(proto).run(feeds)["out0"]
    np.testing.assert_allclose(got @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=1e-5)


def test_quantized_products_keep_their_bytes(backend):
    nodes = [
        node("DequantizeLinear", "x scale zero", "image"),
        node("DequantizeLinear", "w scales", "weights", axis=0),
        node("Conv", "image weights bias", "y", pads=[1] * 4),
        node("DequantizeLinear", "m scales", "matrix"),
        node("MatMul", "image matrix", "z"),
    ]
    fixed = {"w": codes(64, 32, 3, 3, dtype=np.int8), "m": codes(5, 64, dtype=np.int8), "bias": normal(64)}
    fixed |= {"scales": abs(normal(64)) / 99, "scale": np.float32(0.01), "zero": np.uint8(99)}
    proto = model(nodes, feeds := {"x": codes(2, 32, 7, 5)}, fixed, "y z")
    with tw.load(proto, backend) as loaded:
        for name, want in onnxruntime_run(proto, feeds).items():
            np.testing.assert_allclose(loaded.run(feeds)[name], want, 1e-4, 1e-3)
        assert loaded.specialize(feeds).memory.weights < 1.5 * fixed["w"].nbytes


def test_block_weights_stay_packed():
    weights = Fixed(codes(256, 8, 16)), Fixed(normal(256, 8))
    proto, feeds = case(".MatMulNBits", normal(3, 256), *weights, K=256, N=256, block_size=32)
    assert tw.load(proto).specialize(feeds).memory.weights < 0.7 * 256 * 256


def test_a_tied_table_beyond_the_largest_buffer_is_split_and_stored_once():
    table, tokens = normal(4400, 1000), np.int32([0, 4399, 2300, -1])
    graph = tw.Graph()
    rows = tw.gather(graph.constant(table), graph.input("tokens", (4,), "int32"))
    graph.output("y", rows @ table.T)
    plan = fusion.plan(graph.computation(), Capabilities(max_buffer_bytes=2**23))
    sizes = [array.nbytes for array in plan.constants.values()]
    assert max(sizes) <= 2**23 and sum(sizes) == table.nbytes
    want = table[tokens].astype(np.float64) @ table.T
    np.testing.assert_allclose(tw.compile(graph).run({"tokens": tokens})["y"], want, 1e-4, 1e-3)


def test_uint32_divides_and_compares_as_unsigned(backend):
    a, b = U32
    nodes = [node("Div", "a b", "y"), node("Less", "a b", "less"), node("Mul", "a b", "product")]
    got = tw.load(model(nodes, {"a": a, "b": b}, {}, "y less product"), backend).run({"a": a, "b": b})
    for array, want in zip(got.values(), (a // b, a < b, a * b), strict=True):
        np.testing.assert_array_equal(array, want, strict=True)
