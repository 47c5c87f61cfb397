"""ONNX Runtime's MoE and QMoE, against NumPy in float64 and against ONNX Runtime."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node, onnxruntime_run, relative_error

EXPERTS, WIDTH, INNER = 5, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}
full = pytest.mark.full


def mixture(op_type, names, constants, **attributes):
    inputs = {"x": ("float32", (1, "n", WIDTH)), "logits": ("float32", ("n", EXPERTS))}
    made = node(op_type, f"x logits {names}", domain="com.microsoft", k=2, **attributes)
    return model([made], inputs, constants, **{"com.microsoft": 1})


def feeds_of(count):
    random = np.random.default_rng(count)
    shapes = {"x": (1, count, WIDTH), "logits": (count, EXPERTS)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def exact(feeds, w1, b1, w2, b2, normalize_routing_weights=0, swiglu_limit=np.inf, **attributes):
    x, shares = feeds["x"][0].astype(float), np.exp(feeds["logits"].astype(float))
    kept = np.where(shares >= np.sort(shares)[:, -2:-1], shares, 0)
    hidden = np.einsum("rk,enk->ren", x, w1) + b1
    if "swiglu_fusion" in attributes:
        gate, up = np.minimum(hidden[..., 0::2], swiglu_limit), hidden[..., 1::2].clip(-swiglu_limit, swiglu_limit)
        hidden = gate / (1 + np.exp(-attributes.get("activation_alpha", 1) * gate))
        hidden *= up + attributes.get("activation_beta", 0)
    else:
        hidden = np.maximum(hidden, 0)
    y = np.einsum("re,ren->rn", kept, np.einsum("rek,enk->ren", hidden, w2) + b2)
    return y[None] / (kept if normalize_routing_weights else shares).sum(1, keepdims=True)


def check(proto, weights, attributes, counts):
    loaded = tw.load(proto, "vulkan-direct")
    for feeds in map(feeds_of, counts):
        want = exact(feeds, **weights, **attributes)
        assert relative_error(loaded.run(feeds)["y"], want) < 1e-5
        if proto.graph.node[0].op_type == "QMoE":  # On the CPU, ONNX Runtime normalizes whatever the node says.
            want = exact(feeds, **weights, **attributes | {"normalize_routing_weights": 1})
        assert relative_error(onnxruntime_run(proto, feeds)["y"], want) < 0.03


def dense(attributes):
    random, first = np.random.default_rng(0), INNER * (1 + ("swiglu_fusion" in attributes))
    shapes = {"w1": (first, WIDTH), "b1": (first,), "w2": (WIDTH, INNER), "b2": (WIDTH,)}
    return {name: random.standard_normal((EXPERTS, *shape), np.float32) / 6 for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("attributes", "counts"),
    [({}, [3]), pytest.param(CLAMPED | {"normalize_routing_weights": 1}, [1, 7, 30, 19, 200, 2], marks=full)],
)
def test_in_floats(attributes, counts):
    check(mixture("MoE", "w1 b1 w2 b2", weights := dense(attributes), **attributes), weights, attributes, counts)


@full
@pytest.mark.parametrize("activation", ["gelu", "silu", "identity"])
def test_other_activations(activation):
    weights = {name: dense({})[name] for name in ("w1", "w2")}
    proto, feeds = mixture("MoE", "w1 _ w2", weights, activation_type=activation), feeds_of(4)
    assert relative_error(tw.load(proto, "vulkan-direct").run(feeds)["y"], onnxruntime_run(proto, feeds)["y"]) < 1e-5


def packed(codes, bits):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    return (codes.reshape(*codes.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "normalizes"),
    [(4, 32, True, 1), *(pytest.param(*x, marks=full) for x in [(8, 0, False, 1), (4, 0, True, 1), (4, 16, False, 0)])],
)
def test_packed(bits, block, has_zeros, normalizes):
    attributes = SWIGLU | {"normalize_routing_weights": normalizes}
    random, weights, constants = np.random.default_rng(bits), dense(attributes), {}
    for at in "12":
        *lead, depth = shape = weights[f"w{at}"].shape
        codes, scales = random.integers(0, 2**bits, shape), random.random((*lead, depth // (block or depth))) / 2**bits
        zeros = random.integers(0, 2**bits, scales.shape) if has_zeros else np.full(scales.shape, 2 ** (bits - 1))
        weights[f"w{at}"] = (codes - zeros.repeat(block or depth, 2)) * scales.repeat(block or depth, 2)
        scales, zeros = (x if block else x[..., 0] for x in (scales.astype(np.float32), zeros))
        constants |= {f"w{at}": packed(codes, bits), f"s{at}": scales, f"b{at}": weights[f"b{at}"]}
        constants |= {f"z{at}": packed(zeros, bits)} if has_zeros else {}
    names, sizes = "w1 s1 b1 w2 s2 b2" + " _ _ _ z1 z2" * has_zeros, {"block_size": block} if block else {}
    proto = mixture("QMoE", names, constants, expert_weight_bits=bits, **sizes, **attributes)
    check(proto, weights, attributes, [21 if bits == 4 else 2])


@full
def test_a_layer_has_a_width_of_its_own():
    random, weights, constants = np.random.default_rng(0), dense(SWIGLU), {}
    for at, bits in (("1", 4), ("2", 8)):
        codes = random.integers(0, 2**bits, weights[f"w{at}"].shape)
        scales = random.random(codes.shape[:2], np.float32) / 2**bits
        weights[f"w{at}"] = (codes - 2 ** (bits - 1)) * scales[..., None]
        constants |= {f"w{at}": packed(codes, bits), f"s{at}": scales, f"b{at}": weights[f"b{at}"]}
    proto, feeds = mixture("QMoE", "w1 s1 b1 w2 s2 b2", constants, fc2_expert_weight_bits=8, **SWIGLU), feeds_of(3)
    assert relative_error(tw.load(proto, "vulkan-direct").run(feeds)["y"], exact(feeds, **weights, **SWIGLU)) < 1e-5
