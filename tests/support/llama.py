"""A Llama-shaped language model through the graph API, spelled out as exporters spell it."""

import json
from pathlib import Path

import numpy as np

import tileweld as tw

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download():
    """The configuration, the weights in float32, and the folder."""
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["model.safetensors", "config.json", "tokenizer.json"]))
    weights = {name: array.astype(np.float32) for name, array in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), weights, folder


def graph(config, weights, length):
    g, heads, shared = tw.Graph(), config["num_attention_heads"], config["num_key_value_heads"]
    width = config["hidden_size"] // heads
    tokens, positions, keep = (g.input(name, (length,), "int32") for name in ("tokens", "positions", "keep"))
    frequencies = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    angles = tw.cast(positions, "float32")[:, None] @ frequencies[None]
    angles = tw.concat([angles, angles], 1)
    cos, sin = tw.cos(angles), tw.sin(angles)
    mask = (1 - tw.cast(keep, "float32") * np.tri(length)) * float(np.finfo(np.float32).min)

    def norm(x, name):
        return x * tw.rsqrt(tw.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def split(x):
        return tw.permute(tw.reshape(x, (length, shared, -1, width)), (1, 2, 0, 3))

    def rotated(x):
        return x * cos + tw.concat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin

    table = weights["model.embed_tokens.weight"]
    x = tw.gather(g.constant(table), tokens, 0)
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (split(linear(y, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        attended = tw.softmax(rotated(q) @ tw.permute(rotated(k), (0, 1, 3, 2)) * width**-0.5 + mask) @ v
        x = x + linear(tw.reshape(tw.permute(attended, (2, 0, 1, 3)), (length, -1)), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(y, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + linear(gate * tw.sigmoid(gate) * up, f"{layer}.mlp.down_proj")
    g.output("logits", norm(x, "model.norm") @ table.T)
    return g


def feeds(tokens):
    return {"tokens": tokens, "positions": np.arange(len(tokens)), "keep": np.ones(len(tokens), np.int32)}
