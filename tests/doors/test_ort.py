"""`tileweld.ort` beside the real ONNX Runtime: each program here runs on both modules, and must end the same."""

import pickle
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import tileweld as tw
import tileweld.ort
from support.onnx_cases import node_cases

TEXT = """
<ir_version: 8, opset_import: ["": 17], producer_name: "maker", doc_string: "words", domain: "org.test",
 metadata_props: ["rate": "16000"]>
several (float[n, 3] x, int64[?] i, float[3] bias, float[] open, double scalar)
    => (float[] z, int64[k] negated, float[n, 3] y, double[] square, bool[] positive, float16[a, b] flat)
    <float[3] bias = {1, 2, 3}, float[3] gain = {2, 3, 5}, int64[2] wide = {-1, 1}> {
    shifted = Add(x, bias)
    y = Mul(shifted, gain)
    z = Gather(y, i)
    negated = Neg(i)
    square = Mul(scalar, scalar)
    zero = Constant<value_float = 0.0>()
    positive = Greater(open, zero)
    column = Reshape(x, wide)
    flat = Cast<to = 10>(column)
}
"""
MODEL = onnx.parser.parse_model(TEXT).SerializeToString()
PROVIDER = "TileweldExecutionProvider"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("TILEWELD_BACKEND", "vulkan-direct")
    onnxruntime.set_default_logger_severity(4)


def feeds(rows=2, **changes):
    random = np.random.default_rng(rows)
    x, other = (random.integers(-99, 99, shape).astype(np.float32) / 8 for shape in ((rows, 3), (2, 1, 5)))
    return {"x": x, "i": np.int64([1, -1, 0]), "open": other, "scalar": np.array(1.5)} | changes


def session(ort, source=MODEL, **changes):
    options = ort.SessionOptions()
    for name, arguments in changes.items():
        getattr(options, name)(*arguments)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def plain(value):
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.flags.writeable, value.tolist()
    if isinstance(value, list | tuple):
        return type(value), [*map(plain, value)]
    if type(value).__name__ == "NodeArg":
        return str(value), value.name, value.type, value.shape
    if type(value).__name__ == "OrtValue":
        facts = ("shape", "data_type", "element_type", "device_name", "tensor_size_in_bytes", "is_tensor", "numpy")
        return [plain(getattr(value, name)()) for name in facts]
    return type(value), value


def descriptions(ort, made=None):
    made = made or session(ort)
    names = ("producer_name", "graph_name", "domain", "description", "graph_description", "version")
    meta = [getattr(made.get_modelmeta(), name) for name in (*names, "custom_metadata_map")]
    return made.get_inputs(), made.get_outputs(), made.get_overridable_initializers(), meta


def runs(ort):
    made = session(ort)
    return [
        made.run(None, feeds()),
        made.run([], feeds(5), ort.RunOptions()),
        made.run(("y", "negated", "y"), feeds(7, bias=np.float32([4, 5, 7]))),
        made.run(output_names=["z"], input_feed=feeds(x=[[1, 2, 3], [4, 5, 6]])),
        made.run(["z"], feeds(x=np.asfortranarray(feeds(4)["x"])[::-2])),
        made.run(["z"], feeds(x=ort.OrtValue.ortvalue_from_numpy(feeds(3)["x"]))),
        made.run(["y", "flat"], feeds(0, i=np.int64([]))),
        made.run_with_ort_values(None, {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in feeds().items()}),
    ]


def default_options(ort):
    names = [[n for n, x in vars(kind).items() if isinstance(x, property)] for kind in OPTIONS]
    pairs = zip((ort.SessionOptions(), ort.RunOptions()), names, strict=True)
    values = [getattr(options, name) for options, own in pairs for name in own]
    enums = (ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder)
    members = [(name, int(x)) for kind in enums for name, x in kind.__members__.items()]
    assert len(values) > 15
    return [x.name if hasattr(x, "name") else x for x in values], members


OPTIONS = (onnxruntime.SessionOptions, onnxruntime.RunOptions)


def fixed_sizes(ort):
    made = session(ort, add_free_dimension_override_by_name=("n", 2))
    return made.get_inputs(), made.get_outputs()[2], made.run(None, feeds())


def replaced_initializer(ort):
    gain = ort.OrtValue.ortvalue_from_numpy(np.float32([7, 11, 13]))
    return session(ort, add_initializer=("gain", gain)).run(["y"], feeds())


def values(ort):
    value = ort.OrtValue.ortvalue_from_numpy(array := np.arange(6, dtype=np.int8).reshape(2, 3))
    value.update_inplace(array[::-1].copy())
    empty = ort.OrtValue.ortvalue_from_shape_and_type([4, 1], np.float16)
    return value, array, value.data_ptr() == array.ctypes.data, empty.shape(), empty.data_type(), +np.from_dlpack(value)


def bound(ort):
    made, given = session(ort), feeds()
    binding, y, z = made.io_binding(), np.zeros((2, 3), np.float32), np.zeros((3, 3), np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, [2, 3], given["x"].ctypes.data)
    binding.bind_ortvalue_input("i", ort.OrtValue.ortvalue_from_numpy(given["i"]))
    for name in ("open", "scalar"):
        binding.bind_cpu_input(name, given[name])
    binding.bind_output("square")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_numpy(z))
    made.run_with_iobinding(binding)
    first = y.copy(), z.copy(), plain(binding.get_outputs())
    given["x"] += 1
    binding.synchronize_inputs(), made.run_with_iobinding(binding), binding.synchronize_outputs()
    second = binding.copy_outputs_to_cpu()
    binding.clear_binding_outputs(), binding.bind_output("negated"), made.run_with_iobinding(binding)
    return first, second, y, z, binding.get_outputs()


def in_the_background(ort):
    options, results = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    made, given = ort.InferenceSession(MODEL, options), feeds()
    made.run_async(["y"], given, lambda *arguments: results.put(arguments), "mine")
    return results.get(timeout=100)


PROGRAMS = [descriptions, runs, default_options, fixed_sizes, replaced_initializer, values, bound, in_the_background]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_the_results_are_onnx_runtime_s(program):
    assert plain(program(tileweld.ort)) == plain(program(onnxruntime))


@pytest.mark.parametrize("program", [runs, bound], ids=lambda program: program.__name__)
def test_only_the_session_is_swapped(program, monkeypatch):
    want = plain(program(onnxruntime))
    monkeypatch.setattr(onnxruntime, "InferenceSession", tileweld.ort.InferenceSession)
    assert plain(program(onnxruntime)) == want


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    session(ort).run(None, feeds(), options)


def with_binding(ort, *outputs, **changes):
    binding = (made := session(ort)).io_binding()
    for name, array in (given := feeds(**changes)).items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs:
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))
    made.run_with_iobinding(binding)
    return given


MISTAKES = {
    "no file": lambda ort: session(ort, "missing.onnx"),
    "no model": lambda ort: session(ort, b"not a model"),
    "a proto": lambda ort: session(ort, onnx.parser.parse_model(TEXT)),
    "no operator": lambda ort: session(
        ort, onnx.parser.parse_model(TEXT.replace("Neg", "my.Neg").replace("17]", '17, "my": 1]')).SerializeToString()
    ),
    "missing input": lambda ort: session(ort).run(["negated"], {"i": np.int64([1])}),
    "unknown input": lambda ort: session(ort).run(None, feeds(other=np.ones(1))),
    "unknown output": lambda ort: session(ort).run(["shifted"], feeds()),
    "one name": lambda ort: session(ort).run("y", feeds()),
    "float64": lambda ort: session(ort).run(None, feeds(x=np.ones((2, 3)))),
    "int32": lambda ort: session(ort).run(None, feeds(i=np.int32([1]))),
    "size": lambda ort: session(ort).run(None, feeds(x=np.ones((2, 4), np.float32))),
    "rank": lambda ort: session(ort).run(None, feeds(x=np.ones(3, np.float32))),
    "fixed size": lambda ort: session(ort, add_free_dimension_override_by_name=("n", 5)).run(None, feeds()),
    "index": lambda ort: session(ort).run(None, feeds(i=np.int64([2]))),
    "terminate": terminated,
    "no entry": lambda ort: ort.SessionOptions().get_session_config_entry("none"),
    "library": lambda ort: session(ort, register_custom_ops_library=["missing.so"]),
    "update": lambda ort: ort.OrtValue.ortvalue_from_numpy(np.ones(3)).update_inplace(np.ones(4)),
    "nothing bound": with_binding,
    "unknown binding": lambda ort: with_binding(ort, other=np.ones(1)),
    "bound shape": lambda ort: with_binding(ort, ("y", np.ones((3, 3), np.float32))),
    "bound type": lambda ort: with_binding(ort, ("y", np.ones((2, 3), np.float32)), x=np.ones((2, 3))),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_catches_onnx_runtime_s_error_catches_ours(name):
    with pytest.raises(Exception) as theirs:
        MISTAKES[name](onnxruntime)
    with pytest.raises(theirs.type) as ours:
        MISTAKES[name](tileweld.ort)
    assert isinstance(ours.value, tw.TileweldError)
    assert str(pickle.loads(pickle.dumps(ours.value))) == str(ours.value)


@pytest.mark.parametrize("ort", [tileweld.ort, onnxruntime], ids=lambda ort: ort.__name__)
def test_an_option_that_changes_the_outcome_is_honoured_or_refused(ort, tmp_path):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    want = plain(tileweld.ort.InferenceSession(MODEL, options).run(None, feeds()))
    assert plain(session(onnxruntime, tmp_path / "copy.onnx").run(None, feeds())) == want
    options.enable_profiling = True
    with pytest.warns(UserWarning, match="no ONNX Runtime profile"):
        tileweld.ort.InferenceSession(MODEL, options)
    options.add_session_config_entry("session.gqa_value_layout", "BNHS")
    with pytest.raises(tileweld.ort.Fail, match="gqa_value_layout"):
        tileweld.ort.InferenceSession(MODEL, options)


def test_providers_choose_the_options(backend):
    chosen = ("CUDAExecutionProvider", {"device_id": 0}), (PROVIDER, {"backend": backend, "fuse": "0"})
    made = tileweld.ort.InferenceSession(MODEL, providers=chosen)
    assert made.get_providers() == [PROVIDER]
    options = made.get_provider_options()[PROVIDER]
    assert options["backend"] == backend and options["fuse"] == "False"
    assert plain(made.run(None, feeds())) == plain(session(onnxruntime).run(None, feeds()))
    made.set_providers([PROVIDER], [options | {"backend": "opencl", "device": "0"}])
    assert made.get_provider_options()[PROVIDER]["backend"] == "opencl"


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        ((PROVIDER, {"precison": "float16"}), "no option 'precison'"),
        ((PROVIDER, {"backend": "metal"}), "metal"),
        (("CUDAExecutionProvider", {"device_id": 99}), "no GPU number 99"),
        (7, "A provider is a name"),
    ],
)
def test_a_wrong_provider_is_refused(provider, message):
    with pytest.raises(tw.TileweldError, match=message):
        tileweld.ort.InferenceSession(MODEL, providers=[provider])


def test_values_stay_on_the_device(backend, monkeypatch):
    ort, given = tileweld.ort, feeds()
    made = ort.InferenceSession(MODEL, providers=[(PROVIDER, {"backend": backend})])
    binding, x = made.io_binding(), ort.OrtValue.ortvalue_from_numpy(given["x"], "cuda", 0)
    z = ort.OrtValue.ortvalue_from_shape_and_type((3, 3), np.float32, "cuda", 0)
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    for name in ("i", "open", "scalar"):
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(given[name], "cuda"))
    binding.bind_output("y", "cuda"), binding.bind_output("square", "cuda"), binding.bind_output("negated")
    binding.bind_output("z", "cuda", 0, np.float32, z.shape(), z.data_ptr())
    made.run_with_iobinding(binding)
    first = binding.get_outputs()[0]
    binding.bind_ortvalue_input("x", first)
    uploaded, upload = [], tw.Device.upload
    with monkeypatch.context() as patch:
        patch.setattr(tw.Device, "upload", lambda self, x, *rest: uploaded.append(x.dtype) or upload(self, x, *rest))
        made.run_with_iobinding(binding)
    assert uploaded == [np.float64]  # The host computes "square".
    (once,) = (peer := session(onnxruntime)).run(["y"], given)
    want = peer.run(["y", "square", "negated", "z"], given | {"x": once})
    assert plain([*binding.copy_outputs_to_cpu(), first.numpy(), z.numpy()]) == plain([*want, once, want[-1]])
    assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cuda", "cpu", "cuda"]
    binding.bind_cpu_input("i", np.int64([0, 1, 2]))
    with pytest.raises(RuntimeError, match="out of range"):
        made.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match="can't reach cuda memory"):
        binding.bind_input("x", "cuda", 0, np.float32, (2, 3), 0x7F0000)


def test_threads_share_a_session(tmp_path):
    model = onnx.parser.parse_model(TEXT)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    made, peer = tileweld.ort.InferenceSession(tmp_path / "model.onnx"), session(onnxruntime)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda rows: made.run(None, feeds(rows)), range(2, 14)))
    assert plain(got) == plain([peer.run(None, feeds(rows)) for rows in range(2, 14)])


def test_it_needs_no_onnx_runtime(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    code = (
        "import sys, tileweld.ort as ort; ort.InferenceSession('model.onnx'); assert 'onnxruntime' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.full
def test_the_node_cases_are_described_as_in_onnx_runtime():
    compared, differing = 0, []
    for name, case in node_cases().items():
        try:
            want = descriptions(onnxruntime, session(onnxruntime, data := case.model.SerializeToString()))
            made = session(tileweld.ort, data)
        except Exception as error:
            assert isinstance(error, tw.ModelError) or type(error).__module__.startswith("onnxruntime"), name
            continue
        compared += 1
        differing += [name] * (plain(descriptions(tileweld.ort, made)) != plain(want))
    assert compared > 1000 and not differing
