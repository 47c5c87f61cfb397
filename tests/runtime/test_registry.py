import json
from types import ModuleType

import numpy as np
import pytest

import tileweld as tw
from support.samples import affine, finish, script, seeded, start
from support.spy import spied
from tileweld.plugin import Backend, hookimpl, registry
from tileweld.plugin.registry import Registry


class Named(Backend):
    def __init__(self, name):
        self.name = name

    devices = lower = open = None


def plugin(version=1, **hooks):
    module = ModuleType(__name__)
    if version is not None:
        module.TILEWELD_INTERFACE = version
    for name, function in hooks.items():
        setattr(module, f"tileweld_{name}", hookimpl(function))
    return module


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (plugin(None, backends=lambda: [Named("b")]), "states no interface version"),
        (plugin("1", backends=lambda: [Named("b")]), "states no interface version"),
        (plugin(99, backends=lambda: [Named("b")]), "needs interface 99"),
        (plugin(backends=lambda: 1 / 0), "ZeroDivisionError"),
        (plugin(backends=lambda: [Named]), "not an instance of Backend"),
        (plugin(backends=lambda surplus: []), "surplus"),
        (plugin(bakends=lambda: []), "tileweld_bakends"),
        (plugin(rewrites=lambda: [3]), "not a function"),
        (plugin(onnx_converters=lambda: {"Relu": print}), "(domain, operator type)"),
        (plugin(backends=lambda: [Named("a")]), "which plugin 'first' already uses"),
        (plugin(backends=lambda: [Named("auto")]), "which Tileweld already uses"),
    ],
)
def test_a_faulty_plugin_is_reported_and_the_rest_work(faulty, words, caplog):
    plugins, first = Registry(), Named("a")
    plugins.add("first", plugin(backends=lambda: [first]))
    plugins.add("faulty", faulty)
    plugins.add("last", plugin(backends=lambda: [Named("z")], onnx_converters=lambda: {("", "Op"): print}))
    assert list(plugins.backends) == ["a", "z"] and plugins.backends["a"] is first
    assert plugins.converters == {("", "Op"): print}
    (problem,) = plugins.problems
    assert problem.plugin == "faulty" and words in problem.message and str(problem) in caplog.text


def test_rewrites_run_in_the_order_of_their_plugins_names():
    plugins = Registry()
    plugins.add("b", plugin(rewrites=lambda: [min, max]))
    plugins.add("a", plugin(rewrites=lambda: [abs]))
    assert plugins.rewrites == (abs, min, max)


def test_a_rewrite_sees_each_blueprint_and_its_failure_names_it(monkeypatch, cache_dir):
    _, device = spied()
    tw.compile(affine(), device=device)
    seen = []
    plugins = Registry()
    plugins.add("watcher", plugin(rewrites=lambda: [lambda blueprint, _: seen.append(blueprint) or blueprint]))
    monkeypatch.setattr(registry, "_installed", plugins)
    x = seeded(3, 5)
    np.testing.assert_array_equal(tw.compile(affine(), device=device).run({"x": x})["y"], 2 * x + 1)
    assert len(seen) == 1, "the kernel that was cached without the rewrite must not be used"

    def spoil(blueprint, capabilities):
        raise KeyError("spoilt")

    plugins.add("spoiler", plugin(rewrites=lambda: [spoil]))
    with pytest.raises(tw.TileweldError, match=r"spoil failed on kernel .*spoilt"):
        tw.compile(affine(), device=device)


def test_installed_plugins_cannot_take_a_built_in_name_or_stop_the_others(tmp_path):
    (tmp_path / "stranger-1.dist-info").mkdir()
    (tmp_path / "stranger-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: stranger\nVersion: 1\n")
    (tmp_path / "stranger-1.dist-info/entry_points.txt").write_text("[tileweld]\na_broken = broken\na_thief = thief\n")
    (tmp_path / "broken.py").write_text("import a_library_that_is_missing")
    (tmp_path / "thief.py").write_text(
        "from tileweld.plugin import *\nTILEWELD_INTERFACE = 1\n"
        "class Thief(Backend):\n  name = 'opencl'\n  devices = lower = open = None\n"
        "@hookimpl\ndef tileweld_backends(): return [Thief()]\n"
    )
    out, err = finish(start("-m", "tileweld", "devices", "--backend", "opencl", "--json", PYTHONPATH=tmp_path))
    listing = json.loads(out)
    assert listing["devices"][0]["backend"] == "opencl"
    broken, thief = listing["plugin_problems"]
    assert "a_library_that_is_missing" in broken and "'opencl'" in thief and broken in err


def test_drivers_are_loaded_only_when_asked_for():
    script("""
        import sys, tileweld as tw
        drivers = {"pyopencl", "kp", "vulkan"}
        assert not (drivers | {"onnx", "click", "rich", "pluggy"}) & set(sys.modules)
        (device, *_) = tw.devices("opencl")
        assert drivers & set(sys.modules) == {"pyopencl"} and not device._current
    """)
