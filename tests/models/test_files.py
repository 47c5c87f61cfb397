"""Model files as people have them: damaged, mistaken, or with their data elsewhere."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import tileweld as tw
from support.onnx_cases import model, node
from tileweld.frontends.onnx import schemas
from tileweld.frontends.onnx.converters import CONVERTERS
from tileweld.frontends.onnx.files import read_tensor
from tileweld.frontends.onnx.functions import FUNCTIONS

X = {"x": np.float32([[1, 2, 3]])}
WEIGHTS = np.arange(600, dtype=np.float32).reshape(3, 200)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def product():
    return model([node("MatMul", "x w")], X, {"w": WEIGHTS})


def refused(source, message):
    with pytest.raises(tw.ModelError, match=message) as caught:
        tw.load(source).graph(X)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def works(source):
    np.testing.assert_array_equal(tw.reference(tw.load(source).graph(), X)["y"], X["x"] @ WEIGHTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"PK\x03\x04rest", "PyTorch checkpoint"),
        (b"<!DOCTYPE html>", "web page"),
        (b"just some words", "not an ONNX model"),
        (onnx.numpy_helper.from_array(WEIGHTS).SerializeToString(), "not an ONNX model"),
    ],
    ids=range(6),
)
def test_other_files(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    refused(tmp_path / "m.onnx", message)


def test_missing_file_folder_and_wrong_argument(tmp_path):
    refused(tmp_path / "none.onnx", "No such file")
    refused(tmp_path, "Is a directory")
    refused(12, "takes a path, bytes, an onnx.ModelProto or an ExportedProgram")
    refused(onnx.ModelProto(), "no outputs")


def test_every_truncation_is_refused(tmp_path):
    data = model([node("Add", "x w")], X, {"w": X["x"]}).SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        refused(tmp_path / "m.onnx", "truncated")


def test_damaged_bytes_give_a_graph_or_a_clear_error(tmp_path):
    nodes = [
        node("Conv", "x w", "a", pads=[1, 1, 1, 1], strides=[1, 1]),
        node("MaxPool", "a", "b", kernel_shape=[2, 2]),
        node("Shape", "b", "c"),
        node("Reshape", "b c", "d"),
        node("Split", "d", "e f", axis=1),
        node("Concat", "e f", axis=-1),
    ]
    proto = model(nodes, {"x": ("float32", [1, 1, 3, 3])}, {"w": np.ones((2, 1, 1, 1), np.float32)})
    data, random, refusals = proto.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.choice([random.integers(256), random.integers(12)])
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            tw.load(tmp_path / "m.onnx").graph().computation()
        except tw.TileweldError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert refusals > 500


def test_structure_is_checked():
    refused(model([node("Add", "x b", "a"), node("Relu", "a", "b"), node("Relu", "b")], X), "cycle")
    refused(model([node("Add", "x y")], X), "cycle")
    refused(model([node("Add", "x ghost")], X), "'ghost' is used, but nothing defines it")
    refused(model([node("Relu", "x"), node("Neg", "x")], X), "'y' is defined twice")
    refused(model([node("Add", "x")], X), "has 1 inputs")
    refused(model([node("Concat", "x x")], X), "no attribute 'axis'")
    refused(model([node("Softmax", "x", axis=1.5)], X), "'axis' .* has the wrong type")
    proto = product()
    proto.graph.initializer[0].dims[0] = 4
    refused(proto, "data of tensor 'w' is damaged")


def test_nodes_may_come_in_any_order_and_dead_ones_are_ignored():
    works(model([node("Relu", "a"), node("Einsum", "x", "dead"), node("MatMul", "x w", "a")], X, {"w": WEIGHTS}))


def test_local_functions_are_inlined():
    proto = model([node("Layer", "x w", domain="mine")], X, {"w": WEIGHTS}, mine=1)
    body = [node("MatMul", "a b", "c")]
    proto.functions.append(helper.make_function("mine", "Layer", ["a", "b"], ["c"], body, proto.opset_import[:1]))
    works(proto)


def test_one_error_lists_all_that_is_lacking():
    nodes = [
        node("ImageDecoder", "x", "a"),
        node("ImageDecoder", "a", "b"),
        node("Magic", "b", "c", domain="com.example"),
        node("Relu", "c", "d", flavour=3),
        node("Resize", "d _ wide", "e", mode="lanczos"),
        node("Cast", "e", to=onnx.TensorProto.STRING),
    ]
    text = refused(model(nodes, X | {"wide": np.complex64([1])}, **{"com.example": 1}), "lacks")
    for item in ("ImageDecoder (2 times)", "com.example.Magic", "'flavour'", "lanczos", "string", "complex64"):
        assert item in text


def test_opsets_out_of_range_and_attributes_of_other_opsets():
    refused(model([node("Add", "x x")], X, opset=6), "opset 6, which is outside 7 to")
    refused(model([node("Add", "x x")], X, opset=1000), "opset 1000, which is outside 7 to")
    refused(model([node("Gelu", "x")], X, opset=13), "Gelu as of opset 13")
    refused(model([node("ReduceSum", "x", axes=[0])], X, opset=13), "ReduceSum with the attribute 'axes'")


def with_external_data(folder, location="weights.bin", **entries):
    proto = product()
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_external_data(tmp_path):
    onnx.save(product(), tmp_path / "saved.onnx", save_as_external_data=True, location="saved.data")
    works(tmp_path / "saved.onnx")
    refused(onnx.load(tmp_path / "saved.onnx", load_external_data=False), "Pass the model's path")

    path = with_external_data(tmp_path, offset=16, length=WEIGHTS.nbytes)
    refused(path, "'weights.bin', which is missing")
    (tmp_path / "weights.bin").write_bytes(POINTER)
    refused(path, "Git LFS pointer")
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes())
    refused(path, "truncated")
    (tmp_path / "weights.bin").write_bytes(bytes(16) + WEIGHTS.tobytes())
    works(path)
    refused(with_external_data(tmp_path, offset="soon"), "damaged")
    refused(with_external_data(tmp_path, length=4), "damaged")
    os.mkfifo(tmp_path / "pipe")
    refused(with_external_data(tmp_path, "pipe"), "not a file")


def test_external_data_must_be_in_the_models_folder(tmp_path):
    (outside := tmp_path / "outside.bin").write_bytes(WEIGHTS.tobytes())
    folder = tmp_path / "model"
    for location in ("../outside.bin", "sub/../../outside.bin", outside):
        refused(with_external_data(folder, location), "outside the model's folder")
    (folder / "link.bin").symlink_to(outside)
    refused(with_external_data(folder, "link.bin"), "outside the model's folder")


def test_a_download_cache_may_link_both_files_to_its_store(tmp_path):
    blobs, snapshot = with_external_data(tmp_path / "blobs").parent, tmp_path / "snapshot"
    (blobs / "1234").write_bytes(WEIGHTS.tobytes())
    snapshot.mkdir()
    (snapshot / "m.onnx").symlink_to(blobs / "m.onnx")
    (snapshot / "weights.bin").symlink_to(blobs / "1234")
    works(snapshot / "m.onnx")


def test_names_stay_text(backend):
    names = ['x"; */ #define a b\n', "../../é \u202e/* \\", "float"]
    nodes = [helper.make_node("Mul", names[:2], names[2:], name="}\n#error")]
    proto = model(nodes, {names[0]: X["x"]}, {names[1]: X["x"]}, outputs="float")
    assert tw.load(proto, backend=backend).run({names[0]: X["x"]})["float"].tolist() == [[1, 4, 9]]
    refused(model([helper.make_node("Bad\nOp", ["x"], ["y"])], X), r"'Bad\\nOp'")


def test_tensor_files(tmp_path):
    onnx.save_tensor(helper.make_tensor("t", onnx.TensorProto.INT64, [2], [2**40, -1]), tmp_path / "t.pb")
    assert read_tensor(tmp_path / "t.pb").tolist() == [2**40, -1]
    onnx.save_tensor(helper.make_tensor("t", onnx.TensorProto.STRING, [1], [b"a"]), tmp_path / "t.pb")
    with pytest.raises(tw.ModelError, match="holds string"):
        read_tensor(tmp_path / "t.pb")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
def test_tensors_in_typed_fields(dtype, tmp_path):
    values = np.array([[-3, 0], [100, 1]]).astype(dtype)
    onnx.save_tensor(
        helper.make_tensor("t", helper.np_dtype_to_tensor_dtype(values.dtype), (2, 2), values), tmp_path / "t.pb"
    )
    np.testing.assert_array_equal(read_tensor(tmp_path / "t.pb"), values, strict=True)


def test_every_converter_has_a_schema_and_knows_its_attributes():
    standard = {name for name in CONVERTERS | FUNCTIONS if "." not in name} - {"SimplifiedLayerNormalization"}
    opsets, unknown = range(schemas.FIRST_OPSET, schemas.LAST_OPSET + 1), set()
    for op_type in standard:
        versions = [schema for opset in opsets if (schema := schemas.find(op_type, opset))]
        assert versions, op_type
        if op_type in CONVERTERS:
            unknown |= {name for version in versions for name in version.attributes} - CONVERTERS[op_type].attributes
    assert unknown == {"sparse_value", "value_string", "value_strings"}


def test_an_onnx_package_that_is_older_than_the_model_is_named(monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 22)
    tw.load(model([node("Add", "x x")], X, opset=23))
    refused(model([node("Add", "x x", later=1)], X, opset=23), "Upgrade the onnx package")


def test_external_data_is_read_with_no_second_copy(tmp_path):
    weights, path = np.ones((3, 1 << 20), np.float32), tmp_path / "m.onnx"
    onnx.save(model([node("MatMul", "x w")], X, {"w": weights}), path, save_as_external_data=True)
    tw.load(product())  # Its imports aren't to be counted.
    tracemalloc.start()
    try:
        tw.load(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert weights.nbytes <= peak < 1.2 * weights.nbytes
