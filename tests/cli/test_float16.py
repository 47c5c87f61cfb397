"""What the commands tell of float16, and the sizes that they guess."""

import numpy as np
import onnx

from support.onnx_cases import model, node

RANDOM = np.random.default_rng(0)
W, X = RANDOM.standard_normal((16, 16), np.float32), RANDOM.standard_normal((4, 16), np.float32)


def save(nodes, x=X, **constants):
    onnx.save(model(nodes, {"x": ("float32", ["batch", 16])}, {"w": W, **constants}), "model.onnx")
    np.save("x.npy", x)


def wide(cli):
    groups = cli("explain model.onnx -i x.npy --precision float16 --json").json["groups"]
    return {each["tensor"]: each["reason"] for group in groups for each in group["wide"]}


def test_explain_shows_what_stays_wide_and_why(cli):
    save([node("MatMul", "x w", "angles"), node("Concat", "angles angles", "both", axis=1), node("Sin", "both")])
    assert "angle" in wide(cli)["'angles'"] and "angle" in wide(cli)["'w'"]
    assert "32 bits    'angles': it feeds an angle" in cli("explain model.onnx --precision float16 -i x.npy").out


def test_a_run_names_the_model_s_tensor_and_the_decision_ships_with_the_cache(cli):
    save([node("MatMul", "x w", "hidden"), node("MatMul", "hidden w")], X * 2e4)
    assert wide(cli) == {}
    outcome = cli("run model.onnx -i x.npy -o y.npy --precision float16 --check")
    assert "Warning: With precision='float16', 'hidden' (kernel 0, MatMul) overflowed" in outcome.err
    assert np.isfinite(np.load("y.npy")).all() and "a run found it" in wide(cli)["'hidden'"]
    cli("cache export shipped.zip")
    cli("cache clear")
    assert wide(cli) == {}
    assert cli("cache import shipped.zip --json").json["skipped"] == 0
    assert cli("run model.onnx -i x.npy --precision float16").err == ""


def test_check_names_the_first_kernel_that_departs_from_float32(cli):
    """Every kernel is right, but one takes away the offset that has cost an earlier one its low bits."""
    nodes = [node("MatMul", "x w", "a"), node("Add", "a offset", "b"), node("Transpose", "b", "c")]
    nodes += [node("Sub", "c offset", "d"), node("ReduceMax", "d", "e", axes=[0]), node("MatMul", "e v")]
    save(nodes, offset=np.float32(30000), v=W[:4])
    outcome = cli("run model.onnx -i x.npy --check --precision float16 --no-fuse --json", status=1)
    assert "Sub (Sub), is the first to depart from float32: 'd' is off by" in outcome.err
    assert outcome.json["check"]["kernel"] == 3


def test_open_sizes_grow_until_the_model_takes_them(cli):
    inputs = {"x": ("float32", ["batch", "length", 4]), "mask": ("float32", ["batch", "length + 3"])}
    nodes = [node("Gather", "x two", axis=1), node("Relu", "mask", "z")]
    onnx.save(model(nodes, inputs, {"two": np.int64(2)}, "y z"), "model.onnx")
    for command in ("explain", "bench --repeats 1"):
        assert "x [1, 16, 4], mask [1, 19], since the model fails with sizes of 1" in cli(f"{command} model.onnx").err
    onnx.save(model(nodes, inputs, {"two": np.int64(999)}, "y z"), "model.onnx")
    assert (
        "leaves batch, length open, and no guess works. Give them with --dim" in cli("explain model.onnx", status=1).err
    )
