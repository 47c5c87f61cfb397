"""A model that the program cache knows is loaded, and not compiled. No change to it meets a stale entry."""

import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import tileweld as tw
from support.onnx_cases import model, node, relative_error
from tileweld.cli import main
from tileweld.compiler import driver, plain
from tileweld.compiler.tuning.store import TuningResult, TuningStore, identity, kernel_key
from tileweld.model import variants

BACKEND = "vulkan-direct"


def seeded(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


#: The weights have a file of their own, and the bias lies in the record.
W, B, X = seeded(97, 101), seeded(101), seeded(5, 97)


def layer(w=W):
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "sum"), node("Relu", "sum")]
    return model(nodes, {"x": (np.float32, ("n", w.shape[0]))}, {"w": w, "b": B})


def check(loaded, x=X, w=W):
    assert relative_error(loaded.run({"x": x})["y"], np.maximum(x.astype(float) @ w + B, 0)) < 1e-5


def start(source, *inputs, w=W, **options):
    with tw.load(source, BACKEND, **options) as loaded:
        for x in inputs or [X]:
            check(loaded, x, w)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def compiles(monkeypatch):
    made, compile = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda graph, *a, **k: made.append(graph) or compile(graph, *a, **k))
    return made


SCRIPT = """
import sys
import numpy as np
import tileweld as tw, tileweld.ort as ort
from tileweld.cli import main
x = np.load("x.npy")
loaded, session = tw.load("model.onnx"), ort.InferenceSession("model.onnx")
results = [loaded.run({"x": x[:n]})["y"] for n in (5, 3, 4)] + session.run([session.get_outputs()[0].name], {"x": x})
assert not main(["run", "model.onnx", "--input", "x.npy"])
np.save("y.npy", np.concatenate(results))
print([name for name in ("onnx", "tileweld.graph.ops", "tileweld.fusion", "tileweld.kernels") if name in sys.modules])
"""


def test_another_process_starts_from_an_archive_and_imports_no_compiler(backend, path, folder, monkeypatch):
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("TILEWELD_BACKEND", backend)
    np.save("x.npy", X)
    exec(SCRIPT, {})
    cold = np.load("y.npy")
    assert relative_error(cold, np.maximum(np.concatenate([X, X[:3], X[:4], X]).astype(float) @ W + B, 0)) < 1e-5
    assert not main(["cache", "export", "all.zip"]) and not main(["cache", "export", "--no-weights", "kernels.zip"])
    assert not any(name.startswith("programs") for name in zipfile.ZipFile("kernels.zip").namelist())
    if os.name == "posix":
        assert not any(each.stat().st_mode & 0o77 for each in [path.parent / "all.zip", *folder.glob("programs/*")])
    assert not main(["cache", "clear"]) and not [*folder.iterdir()]
    assert not main(["cache", "import", "all.zip"])
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]" and np.array_equal(np.load("y.npy"), cold)


@pytest.mark.parametrize("external", [False, True])
def test_other_weights_of_the_same_size_and_date_are_another_model(external, path, compiles):
    def save(w):
        (path.parent / "data").unlink(missing_ok=True)
        onnx.save(layer(w), path, save_as_external_data=external, location="data")
        for file in path.parent.glob("[md]*"):
            os.utime(file, (1e9, 1e9))

    other = W.copy()
    other[50, :] += 1
    for w, count in ((W, 1), (W, 1), (other, 2), (other, 2), (W, 2)):
        save(w)
        start(path, w=w)
        assert len(compiles) == count
    loaded = tw.load(path, BACKEND)
    save(other)
    check(loaded, X[:2])
    check(pickle.loads(pickle.dumps(loaded)))
    (cut := path.parent / "data" if external else path).write_bytes(cut.read_bytes()[:-500])
    with pytest.raises(tw.ModelError, match="truncated"):
        tw.load(path, BACKEND)


def test_each_option_has_its_own_entry_and_no_cache_has_none(path, folder, compiles):
    start(path, cache=False)
    assert not folder.exists()
    for options, count in (({}, 2), ({"fuse": False}, 3), ({"precision": "float32"}, 4), ({"fuse": False}, 4)):
        start(path, **options)
        assert len(compiles) == count
    start(path.read_bytes())
    start(layer())
    assert len(compiles) == 4


@pytest.mark.parametrize("pattern", ["programs/*.record", "programs/*.weight", "kernels/*"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], lambda data: data[:20]])
def test_damage_costs_one_compile(pattern, damage, path, folder, compiles):
    start(path)
    compiles[:] = [None]
    for file in folder.glob(pattern):
        file.write_bytes(damage(file.read_bytes()))
    start(path)
    start(path)
    assert len(compiles) == 2


def test_a_loaded_program_does_all_that_a_compiled_one_does(path, compiles):
    with tw.load(path, BACKEND) as cold:
        told = [(k.name, k.schedule, k.source, k.blueprint.signature) for k in cold.specialize({"x": X}).kernels]
    with tw.load(path, BACKEND) as loaded:
        program = loaded.specialize({"x": X})
        assert len(program.profile({"x": X})) == len(told) and all(k.from_cache and k.source for k in program.kernels)
        assert len(compiles) == 1
        assert [(k.name, k.schedule, k.source, k.blueprint.signature) for k in program.kernels] == told
    with pytest.raises(tw.TileweldError, match="closed"):
        program.run({"x": X})


def test_a_general_variant_is_loaded_and_then_specialized(path, compiles, monkeypatch):
    start(path, X, X[:3])
    monkeypatch.setattr(variants, "traced", None)
    with tw.load(path, BACKEND) as loaded:
        for length in (9, 40, *[7] * 8):
            check(loaded, seeded(length, 97))
        (general,) = loaded._variants._general
        general.job.wait()
        assert general.program._widening.specialized and len(compiles) == 2
        check(loaded, seeded(7, 97, seed=1))
        assert general.program.kernels[0].blueprint
        check(loaded, seeded(20_000, 97))


@pytest.mark.parametrize("to_host", [True, False])
def test_a_loaded_program_recovers_from_an_overflow_and_is_stored_again(to_host, compiles):
    v, large = seeded(101, 33) / 100, X * 2e4
    nodes = [node("MatMul", "x w", "wide"), node("Relu", "wide", "kept"), node("MatMul", "kept v")]
    source = model(nodes, {"x": X}, {"w": W, "v": v})

    def run(x, to_host=True):
        with tw.load(source, BACKEND, precision="float16") as loaded:
            if not to_host:
                loaded.run({"x": X}, to_host=False)  # A first run always waits for its result.
                with pytest.raises(tw.InputError, match="float16"):
                    loaded.run({"x": x}, to_host=False)["y"].numpy()
            assert relative_error(loaded.run({"x": x})["y"], np.maximum(x.astype(float) @ W, 0) @ v) < 5e-3
            return loaded.specialize({"x": x})._widening.revision

    assert run(X) == 0 and run(large, to_host) > 0
    count = len(compiles)
    assert run(large) == 0 and len(compiles) == count


def test_a_tuning_result_counts_only_for_its_own_kernel(path, compiles):
    with tw.load(path, BACKEND) as loaded:
        program = loaded.specialize({"x": X})

    def tune(body_key):
        TuningStore().write(TuningResult(identity(program.device), kernel_key(body_key), "", None, 1, 1, "rapid", []))
        compiles.clear()
        start(path)
        return len(compiles)

    tune("the first result of all")
    assert tune("another model's") == 0 and tune(driver.plan_of(program).groups[0].body.key) == 1


def test_the_stages_of_a_model_with_graph_breaks_are_loaded(compiles, monkeypatch):
    def branch(op_type):
        """The two differ in nothing but their operator."""
        return helper.make_graph([node(op_type, "picked", "a")], "branch", [], [onnx.ValueInfoProto(name="a")])

    nodes = [
        *(node("MatMul", "x w", "product"), node("ReduceSum", "product", "total", keepdims=0)),
        *(node("Greater", "product zero", "mask"), node("NonZero", "mask", "at"), node("Transpose", "at", "pairs")),
        *(node("GatherND", "product pairs", "picked"), node("Greater", "total zero", "positive")),
        node("If", "positive", then_branch=branch("Sqrt"), else_branch=branch("Neg")),
    ]
    source = model(nodes, {"x": (np.float32, ("n", 97))}, {"w": W, "zero": np.float32(0)})

    def run():
        with tw.load(source, BACKEND) as loaded:
            for x in (sign * seeded(length, 97) for length in (5, 3, 4) for sign in (1, -1)):
                product = x.astype(float) @ W
                want = np.sqrt(product[product > 0]) if product.sum() > 0 else -product[product > 0]
                assert relative_error(loaded.run({"x": x})["y"], want) < 1e-4

    run()
    compiles.clear()
    monkeypatch.setattr(variants, "traced", None)
    run()
    assert not compiles


def test_an_int64_beyond_one_word_meets_no_narrow_program(compiles):
    source = model([node("Add", "x x")], {"x": (np.int64, (3,))})
    for x, count in (([1, 2, 3], 1), ([1, 2**40, 3], 2), ([4, 5, -6], 2), ([-(2**35), 0, 7], 2)):
        assert tw.load(source, BACKEND).run({"x": np.array(x)})["y"].tolist() == [2 * each for each in x]
        assert len(compiles) == count


def test_weights_keep_to_the_limit_and_displace_no_kernel(folder, monkeypatch):
    monkeypatch.setenv("TILEWELD_CACHE_SIZE", "200K")
    start(layer())
    kernels = {*folder.glob("kernels/*")}
    for seed in range(1, 7):
        start(layer(w := seeded(97, 101, seed=seed)), w=w)
        assert sum(file.stat().st_size for file in folder.glob("*/*")) <= 200 << 10
    assert kernels <= {*folder.glob("kernels/*")} and (weights := {*folder.glob("programs/*.weight")})
    start(layer(w := seeded(400, 101)), seeded(5, 400), w=w)
    assert {*folder.glob("programs/*.weight")} <= weights


@pytest.mark.parametrize(
    "kind", ["os:getcwd", "pathlib:Path", "tileweld.model.store:Store", "tileweld.graph.sizes:Counter"]
)
def test_a_record_can_name_only_tilewelds_own_data(kind):
    table = json.dumps([[kind], ["list", [0]]]).encode()
    with pytest.raises(plain.NotPlain):
        plain.decode(struct.pack("<Q", len(table)) + table)
