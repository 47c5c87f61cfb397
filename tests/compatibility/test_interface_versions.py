"""A plugin meets no instruction that is newer than the interface that it states."""

from types import ModuleType
from typing import get_args

import numpy as np
import pytest

import tileweld as tw
from support.spy import Spy
from tileweld import plugin
from tileweld.blueprint import versions
from tileweld.blueprint.operations import OPERATIONS
from tileweld.conformance.switches import switched
from tileweld.plugin import OPTIONAL_FUNCTIONS, Capabilities, Let, hookimpl, registry, walk

X = np.random.default_rng(0).standard_normal((3, 500)).astype(np.float32)


def instructions(blueprint):
    return {each.op if isinstance(each, Let) else type(each).__name__ for each in walk(blueprint.body)}


@pytest.fixture
def install(monkeypatch):
    """Stands in for a later release, in which tanh and AllReduce came with interface 2."""
    monkeypatch.setattr(registry, "INTERFACE_VERSION", 2)
    monkeypatch.setattr(versions, "SINCE", versions.SINCE | {"tanh": 2, "AllReduce": 2})
    plugins = registry.Registry()

    def add(name, version, **hooks):
        module = ModuleType(__name__)
        vars(module).update({f"tileweld_{hook}": hookimpl(function) for hook, function in hooks.items()})
        module.TILEWELD_INTERFACE = version
        plugins.add(name, module)
        monkeypatch.setattr(registry, "_installed", plugins)

    return add


def run(device):
    graph = tw.Graph()
    graph.output("y", tw.sum(tw.tanh(graph.input("x", X.shape)), 1))
    got = tw.compile(graph, device=device, cache=False).run({"x": X})["y"]
    np.testing.assert_allclose(got, np.tanh(X.astype(np.float64)).sum(1), atol=1e-4)


def test_every_instruction_has_a_version_and_every_statement_is_exported():
    statements = {kind.__name__ for kind in get_args(plugin.Statement)}
    assert versions.SINCE.keys() == (statements - {"Let"}) | OPERATIONS.keys()
    assert statements <= set(plugin.__all__) and max(versions.ADDED) == plugin.INTERFACE_VERSION


def test_a_rewrite_sees_only_its_own_version(install):
    device, seen = tw.Device(Spy()), {}

    def watcher(name):
        return lambda: [lambda blueprint, _: seen.update({name: instructions(blueprint)}) or blueprint]

    install("a_new", 2, rewrites=watcher("new"))
    install("b_old", 1, rewrites=watcher("old"))
    run(device.with_capabilities(switched(device.capabilities, "gpu")))
    assert {"tanh", "AllReduce"} <= seen["new"] and not {"tanh", "AllReduce"} & seen["old"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_backend_that_claims_all_functions_gets_those_of_its_version(install, version):
    spy, seen = Spy("opencl", capabilities=Capabilities(functions=OPTIONAL_FUNCTIONS)), set()
    spy.faults["lower"] = lambda blueprint: seen.update(instructions(blueprint))
    install("spy", version, backends=lambda: [spy])
    run(tw.Device(spy))
    assert ("tanh" in seen) == (version == 2)
