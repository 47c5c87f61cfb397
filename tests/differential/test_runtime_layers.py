"""ONNX Runtime's fused layers against ONNX Runtime, with random optional inputs and attributes."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, get_all_operator_schema

import tileweld as tw
from support.onnx_cases import model, node, onnxruntime_run
from tileweld.frontends.onnx.converters import CONVERTERS
from tileweld.graph.reference import evaluate

pytestmark = pytest.mark.tools


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def maybe(self, value):
        return self.one(value, None)

    def integers(self, low, high, *shape, dtype=np.int32):
        return self.rng.integers(low, high + 1, shape).astype(dtype)

    def attributes(self, **choices):
        return {name: self.one(*values) for name, values in choices.items() if self.one(True, False)}

    def mask(self, batch, queries, keys):
        ends = self.integers(1, keys, batch)
        return self.one(
            None,
            ends,
            np.concatenate([ends, self.integers(0, keys, batch) % ends]),
            np.concatenate([ends, np.arange(batch + 1) * queries, np.arange(batch + 1) * keys]).astype(np.int32),
            self.integers(0, 2, batch, keys),
            self.integers(0, 1, self.one(1, batch), 1),
            self.integers(0, 1, batch, queries, keys),
        )

    def bias(self, batch, heads, queries, keys):
        return self.maybe(self.normal(self.one(1, batch), self.one(1, heads), queries, keys))


def attention(d):
    batch, length, past, width = d.one(1, 2), d.one(1, 3), d.one(0, 0, 4), d.one(8, 8, 6)
    inputs = [d.normal(batch, length, 5), d.normal(5, 16 + width) / 2, d.normal(16 + width)]
    inputs += [d.mask(batch, length, past + length), d.normal(2, batch, 2, past, 4) if past else None]
    inputs += [d.bias(batch, 2, length, past + length)]
    attributes = d.attributes(unidirectional=(0, 1), scale=(0.0, 0.3), mask_filter_value=(-1.0, -1e4))
    attributes |= {"qkv_hidden_sizes": [8, 8, width]} if width != 8 else {}
    return "Attention", inputs, 1 + bool(past), {"num_heads": 2, **attributes}


def multi_head(d):
    batch, queries, keys, past = d.one(1, 2), d.one(1, 2, 5), d.one(1, 2, 5), d.one(0, 0, 4)
    layout = d.one((batch, keys, 8), (batch, keys, 8), (batch, 2, keys, 4))
    inputs = [d.normal(batch, queries, 8), d.normal(*layout), d.normal(*layout), d.maybe(d.normal(24))]
    inputs += [d.mask(batch, queries, past + keys), d.bias(batch, 2, queries, past + keys)]
    inputs += [d.normal(batch, 2, past, 4) for _ in "kv" if past]
    attributes = d.attributes(unidirectional=(0, 1, 1), scale=(0.0, 0.3), mask_filter_value=(-1.0, -1e4))
    return "MultiHeadAttention", inputs, 3 if past else d.one(1, 3), {"num_heads": 2, **attributes}


def group_query(d):
    batch, length, past = d.one(1, 2), d.one(1, 4), d.one(0, 3)
    total, angles = past + length, d.normal(20, d.one(8, 16))
    inputs = [d.normal(batch, length, 32 * heads) for heads in (4, 2, 2)]
    inputs = d.one(inputs, [np.concatenate(inputs, 2), None, None])
    inputs += [d.normal(batch, 2, past, 32) for _ in "kv"]
    inputs += [np.full(batch, total - 1, np.int32), np.array(total, np.int32)]
    rotary = d.one(0, 1, 1)
    inputs += [np.cos(angles), np.sin(angles)] if rotary else [None, None]
    inputs += [d.maybe(d.integers(0, 12, batch, length, dtype=np.int64)), d.bias(batch, 4, length, total)]
    inputs += [d.maybe(d.normal(4))]
    attributes = d.attributes(
        scale=(0.0, 0.3),
        softcap=(0.0, 2.0),
        local_window_size=(-1, 1, 2),
        rotary_interleaved=(0, 1),
        smooth_softmax=(-1, 0, 1),
        causal=(0, 1),
    )
    return "GroupQueryAttention", inputs, 3, {"num_heads": 4, "kv_num_heads": 2, "do_rotary": rotary, **attributes}


def rotary(d):
    batch, length, pairs = d.one(1, 2), d.one(1, 3), d.one(2, 4)
    steps = d.integers(0, 9, *d.one((1,), (batch, length)), dtype=np.int64)
    x, angles = d.normal(*d.one((batch, length, 16), (batch, 2, length, 8))), d.normal(14, pairs)
    attributes = d.attributes(interleaved=(0, 1), num_heads=(0, 2), rotary_embedding_dim=(0, 4, 8), scale=(1.0,))
    return "RotaryEmbedding", [x, steps, np.cos(angles), np.sin(angles)], 1, attributes


def embedding(d):
    batch, length = d.one(1, 2), d.one(1, 5)
    segments = d.maybe(d.integers(0, 1, batch, length))
    inputs = [d.integers(0, 8, batch, length), segments, d.normal(9, 6), d.normal(7, 6)]
    inputs += [None if segments is None else d.normal(2, 6), d.normal(6), d.normal(6)]
    inputs += [d.maybe(d.integers(0, 1, batch, length)), d.maybe(d.integers(0, 6, d.one(1, batch), length))]
    return "EmbedLayerNormalization", inputs, d.one(2, 3), d.attributes(epsilon=(0.5,), mask_index_type=(1,))


def skip_norm(d):
    simplified = d.one("", "Simplified")
    inputs = [d.normal(2, 3, 6), d.normal(*d.one((2, 3, 6), (1, 3, 6), (3, 6))), d.normal(6)]
    inputs += [d.maybe(d.normal(6)) for _ in range(1 if simplified else 2)]
    return f"Skip{simplified}LayerNormalization", inputs, 1, d.attributes(epsilon=(0.5,))


def single(op_type, inputs, outputs, attributes):
    feeds = {f"x{at}": x for at, x in enumerate(inputs) if x is not None}
    names = " ".join("_" if x is None else f"x{at}" for at, x in enumerate(inputs))
    outputs = " ".join(f"y{at}" for at in range(outputs))
    made = node(op_type, names, outputs, domain="com.microsoft", **attributes)
    return model([made], feeds, outputs=outputs, **{"com.microsoft": 1}), feeds


def agree(proto, feeds, want, what=""):
    graph = tw.load(proto).graph(feeds)
    got = evaluate(graph.computation(), {name: feeds[name] for name in graph.inputs})
    for name in want:
        # In float32, scores that a mask has moved to -10,000 keep three decimals.
        np.testing.assert_allclose(got[name], want[name], 2e-3, 2e-3, err_msg=f"{name} of {what}")


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("layer", [attention, multi_head, group_query, rotary, embedding, skip_norm])
def test_a_layer_agrees(layer, count):
    compared = 0
    for seed in range(count):
        proto, feeds = single(*layer(Draw(seed)))
        try:
            want = onnxruntime_run(proto, feeds)
        except (Fail, InvalidArgument):
            continue
        agree(proto, feeds, want, f"seed {seed}")
        compared += 1
    assert compared > count / 3


@pytest.mark.parametrize("steps", [[[11]], [[3, 7, 8, 9]]])
def test_grouped_queries_take_their_positions(steps):
    d, length = Draw(0), len(steps[0])
    past, angles = 5 * (length == 1), d.normal(20, 8)
    inputs = [*(d.normal(1, length, 16 * heads) for heads in (4, 2, 2)), *(d.normal(1, 2, past, 16) for _ in "kv")]
    inputs += [np.int32([past + length - 1]), np.array(past + length, np.int32), np.cos(angles), np.sin(angles)]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    proto, feeds = single("GroupQueryAttention", [*inputs, np.int64(steps)], 3, attributes)
    agree(proto, feeds, onnxruntime_run(proto, feeds))


def test_a_causal_mask_starts_at_the_first_key_where_there_is_no_past():
    d = Draw(0)
    inputs = [d.normal(1, 2, 8), d.normal(1, 5, 8), d.normal(1, 5, 8)]
    proto, feeds = single("MultiHeadAttention", inputs, 1, {"num_heads": 2, "unidirectional": 1})
    agree(proto, feeds, onnxruntime_run(proto, feeds))


def test_every_attribute_that_has_a_default_is_known():
    schemas = {f"{schema.domain}.{schema.name}": schema for schema in get_all_operator_schema()}
    known = {name: converter.attributes for name, converter in CONVERTERS.items() if name in schemas}
    assert len(known) > 30
    assert not [(name, each) for name in known for each in schemas[name].attributes if each not in known[name]]


def test_attributes_at_their_defaults_change_nothing():
    op_type, inputs, outputs, attributes = group_query(Draw(1))
    defaults = {"causal": 1, "k_quant_type": "NONE", "v_quant_type": "NONE", "sliding_window_cache": 0}
    proto, feeds = single(op_type, inputs, outputs, attributes | defaults | {"local_window_size": -1})
    agree(proto, feeds, onnxruntime_run(proto, feeds))


@pytest.mark.parametrize(("attribute", "value"), [("k_quant_type", "PER_TENSOR"), ("sliding_window_cache", 1)])
def test_other_values_are_refused(attribute, value):
    op_type, inputs, outputs, attributes = group_query(Draw(1))
    with pytest.raises(tw.ModelError, match=f"{attribute}={value!r}"):
        tw.load(single(op_type, inputs, outputs, attributes | {attribute: value})[0])


def test_weights_that_are_not_prepacked():
    d = Draw(0)
    constants = {"w": d.integers(0, 255, 3, 2, 8, dtype=np.uint8), "s": d.normal(3, 2)}
    made = node("MatMulNBits", "x w s", domain="com.microsoft", K=32, N=3, block_size=16, weight_prepacked=0)
    feeds = {"x": d.normal(2, 32)}
    proto = model([made], feeds, constants, **{"com.microsoft": 1})
    agree(proto, feeds, onnxruntime_run(proto, feeds))


def test_a_file_need_not_name_the_opset_of_onnx_runtime_s_operators():
    feeds = {"x": Draw(0).normal(3, 5)}
    proto = model([node("QuickGelu", "x", domain="com.microsoft")], feeds)
    agree(proto, feeds, onnxruntime_run(proto, feeds))
