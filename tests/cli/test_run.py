import errno
import io
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from safetensors.numpy import save as as_safetensors

import tileweld as tw
from support.samples import layers, save_model, seeded
from support.spy import Spy, spied
from tileweld.compiler.check import check
from tileweld.fusion import planning
from tileweld.plugin import registry

X = seeded(2, 3, 8, 8)


def test_a_run_names_its_device_and_writes_its_output(cli, want, backend):
    outcome = cli("run model.onnx --input x=x.npy --output y.npy --check --backend", backend)
    np.testing.assert_allclose(np.load("y.npy"), want, rtol=1e-6)
    device = tw.compile(layers([seeded(2, 2)]), backend=backend).device
    assert str(device) in outcome.out and ("software device" in outcome.out) == device.software
    assert "Check passed" in outcome.out and not outcome.err
    again = cli("run model.onnx -i x.npy --json --backend", backend).json
    assert again["kernels_from_cache"] == again["kernels"] > 0 and again["outputs"]["y"]["shape"] == [2, 5]


@pytest.mark.parametrize("argument", ["x=big.npy", "named.npz", "x=named.npz", "unnamed.npz", "x=x.pb", "x=a=b.npy"])
def test_input_files(cli, want, argument):
    np.save("big.npy", np.asfortranarray(X.astype(">f8")))
    np.save("a=b.npy", X)
    np.savez("named.npz", x=X)
    np.savez_compressed("unnamed.npz", X)
    onnx.save_tensor(numpy_helper.from_array(X), "x.pb")
    cli("run model.onnx -o y.npz -o y=y.pb -i", argument)
    for got in (np.load("y.npz")["y"], numpy_helper.to_array(onnx.load_tensor("y.pb"))):
        np.testing.assert_allclose(got, want, rtol=1e-6)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("bad.npy", saved(np.save, np.array([Trap()])), "pickled"),
        ("bad.npz", saved(np.savez, x=np.array([Trap()])), "pickled"),
        ("bad.npy", pickle.dumps(Trap()), "no .npy"),
        ("bad.pkl", pickle.dumps(Trap()), "no .npy"),
        ("bad.npy", saved(np.save, X)[:300], "cut short"),
        ("bad.npy", saved(np.save, X)[:40], "cut short"),
        ("bad.npz", saved(np.savez, x=X)[:300], "cut short"),
        ("bad.npy", b"", "no .npy"),
        ("bad.pb", b"1, 2, 3\n", "bad.pb"),
        ("bad.npy", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("bad.npz", saved(np.savez, a=X, b=X), "holds 'a', 'b'"),
        ("bad.npy", saved(np.save, X.astype(str)), "text"),
        ("bad.npy", saved(np.save, X.astype(complex)), "complex"),
        ("bad.npy", saved(np.save, X.transpose(0, 2, 3, 1)), "NHWC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_file_gets_one_line(cli, want, name, content, words):
    Path(name).write_bytes(content)
    assert words in cli(f"run model.onnx -i x={name} -o y.npy", status=1).err
    assert not Path("unpickled").exists() and not Path("y.npy").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.onnx -i x.npy", "absent.onnx"),
        ("run x.npy -i x.npy", "x.npy"),
        ("run model.onnx", "--input x=FILE"),
        ("run model.onnx -i z=x.npy", "no input 'z'"),
        ("run model.onnx -i x.npy -i z=x.npy", "'z'"),
        ("run model.onnx -i x=absent.npy", "absent.npy"),
        ("run model.onnx -i x.npy -i x=x.npy", "twice"),
        ("run model.onnx -i x.npy -o absent/y.npy", "no folder absent"),
        ("run model.onnx -i x.npy -o y.txt", ".npz"),
        ("run model.onnx -i x.npy -o z=y.npy", "no output 'z'"),
        ("run model.onnx -i x.npy --backend cuda", "no backend 'cuda'"),
        ("run model.onnx -i x.npy --device 99", "No device matches"),
    ],
)
def test_a_wrong_request_gets_one_line(cli, want, line, words):
    assert words in cli(line, status=1).err


@pytest.mark.parametrize(
    ("content", "size", "words"),
    [
        (as_safetensors({"w": X}), None, "a safetensors file"),
        (as_safetensors({"w": X}), 2**31, "a safetensors file"),
        (pickle.dumps({"w": 1}), None, "a pickle"),
        (b'{\n  "model_type": "llama"}', None, "a JSON file"),
        (b"\x1c\0\0\0TFL3\0\0", None, "TensorFlow Lite"),
    ],
    ids=["safetensors", "large safetensors", "pickle", "json", "tflite"],
)
def test_a_model_in_another_format_is_named(cli, content, size, words):
    Path("model").write_bytes(content)
    os.truncate("model", size or len(content))
    assert words in cli("run model", status=1).err


@pytest.fixture
def scalars(cli):
    text = """<ir_version: 8, opset_import: ["": 17]>
    scalars (int32 sr, float[1] gain, bool on, float[n] x) => (float[n] y) {
        rate = Cast<to = 1>(sr)
        scaled = Mul(x, gain)
        y = Where(on, scaled, rate)
    }"""
    onnx.save(onnx.parser.parse_model(text), "scalars.onnx")
    return "run scalars.onnx -i gain=-2.5e-1 -i x=[1,2.5] -o y.npy"


def test_an_input_may_be_written_out(cli, scalars):
    for on, want in (("true", [-0.25, -0.625]), ("False", [16000, 16000])):
        cli(f"{scalars} --input sr=16000 -i on={on}")
        assert np.load("y.npy").tolist() == want
    Path("16000").write_bytes(saved(np.save, np.int32(7)))
    cli(f"{scalars} --input sr=16000 -i on=0")
    assert np.load("y.npy").tolist() == [7, 7], "a file of that name comes first"


@pytest.mark.parametrize(
    ("value", "words"),
    [("0.5", "can't hold 0.5"), ("3000000000", "can't hold"), ("16,000", "neither a file nor"), ("[1,2]", "shape")],
)
def test_a_written_input_is_never_bent_to_fit(cli, scalars, value, words):
    assert words in cli(f"{scalars} -i on=true -i sr={value}", status=1).err


def test_types_that_the_device_or_numpy_lacks(cli):
    text = """<ir_version: 8, opset_import: ["": 17]>
    wide (double[2] x, uint64[2] k) => (double[2] y, uint64[2] same, bfloat16[2] short) {
        y = Exp(x)
        same = Identity(k)
        short = Cast<to = 16>(x)
    }"""
    onnx.save(onnx.parser.parse_model(text), "wide.onnx")
    cli(f"run wide.onnx -i x=[0,1.5] -i k=[{2**64 - 1},1] -o all.npz")
    with np.load("all.npz") as saved:
        assert saved["same"].tolist() == [2**64 - 1, 1] and saved["short"].tolist() == [0, 1.5]
    assert "host to host" in cli("bench wide.onnx").out


def test_a_failed_write_leaves_the_old_output(cli, want, monkeypatch):
    def half(file, *_, **__):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("y.npy").write_text("old")
    before = set(os.listdir())
    monkeypatch.setattr(np, "save", half)
    assert "Can't write y.npy: No space" in cli("run model.onnx -i x.npy -o y.npy --no-cache", status=1).err
    assert Path("y.npy").read_text() == "old" and set(os.listdir()) == before


@pytest.mark.parametrize("name", ["file", "../escaped", "a=b\x1b[2J\n"])
def test_names_from_a_model_stay_text(cli, want, name):
    os.mkdir("inner")
    save_model("model.onnx", x=f"{name}.in", y=name)
    outcome = cli("run model.onnx -o inner/y.npz -i", f"{name}.in=x.npy")
    np.testing.assert_allclose(np.load("inner/y.npz")[name], want, rtol=1e-6)
    assert "\x1b" not in outcome.out and sorted(os.listdir()) == ["cache", "inner", "model.onnx", "x.npy"]


def test_check_names_the_first_kernel_that_differs(cli, want, monkeypatch):
    groups = cli("explain model.onnx -i x.npy --no-fuse --json").json["groups"]
    number = next(group["number"] for group in groups if group["ops"] == ["Relu"])
    spy = Spy()
    spy.corrupt = lambda blueprint: replace(blueprint, body=()) if blueprint.name == "Relu" else blueprint
    monkeypatch.setitem(registry.installed().backends, "spy", spy)
    outcome = cli("run model.onnx -i x.npy --check --no-fuse --backend spy --json", status=1)
    assert f"Kernel {number}, Relu" in outcome.err and outcome.json["check"]["kernel"] == number
    assert not outcome.json["check"]["passed"] and outcome.json["check"]["errors"]["y"] > 0.01


def test_check_allows_for_float16(cli, want):
    np.save("x.npy", np.random.default_rng(0).normal(size=X.shape))
    assert cli("run model.onnx -i x.npy --check --precision float16 --json").json["check"]["passed"]


def test_check_tells_a_race_and_a_wrong_rewrite_from_a_wrong_kernel(monkeypatch):
    graph, other, feeds = layers([seeded(7, 7)]), layers([seeded(7, 7, seed=1)]), {"x": seeded(5, 7)}
    program = tw.compile(graph, device=spied()[1])
    outputs = program.run(feeds)
    assert check(program, graph.computation(), feeds, outputs).fault == ""
    assert "run together" in check(program, graph.computation(), feeds, {"y": outputs["y"] + 1}).fault
    monkeypatch.setattr(planning, "simplify", lambda *_, **__: graph.computation())
    assert "simplifying" in check(program, other.computation(), feeds, outputs).fault


def test_a_mask_s_huge_values_hide_no_error():
    spy, device = spied()
    graph, feeds = tw.Graph(), {"x": np.float32([1, 2, 3, -3e38])}
    graph.output("y", graph.input("x", (4,)) + 1)
    wrong = tw.Graph()
    wrong.output("y", wrong.input("x", (4,)) + 2)
    blueprint = tw.compile(wrong, device=device).kernels[0].blueprint
    spy.corrupt = lambda _: blueprint
    program = tw.compile(graph, device=device, cache=False)
    assert "3 of 4 elements are wrong" in check(program, graph.computation(), feeds, program.run(feeds)).fault
