"""Every piece of inline PTX assembles, for every generation of NVIDIA's GPUs that gets it."""

from dataclasses import replace

import numpy as np
import pytest

import tileweld as tw
from support.ptx import assemble, device_info
from tileweld import fusion, kernels
from tileweld.blueprint.squads import LAYOUT
from tileweld.compiler.codegen import blueprint_of
from tileweld.compiler.probe import squad_trial
from tileweld.conformance.levels.schedules import most_varied
from tileweld_opencl.lowering import lower

pytestmark = pytest.mark.tools


def graphs():
    def product(dtype, constant):
        a = (graph := tw.Graph()).input("a", (1500, 272), dtype)
        b = graph.constant(np.ones((272, 3000), dtype)) if constant else graph.input("b", (272, 3000), dtype)
        graph.output("y", a @ b + graph.input("c", (3000,), dtype) if dtype == "float16" else tw.matmul_integer(a, b))
        return graph

    yield from (product(*each) for each in (("float16", True), ("float16", False), ("int8", True), ("uint8", True)))
    x = (graph := tw.Graph()).input("x", (2, 30, 30, 32), "float16")
    graph.output("y", tw.conv2d(x, graph.constant(np.ones((48, 3, 3, 32), np.float16)), padding=1))
    yield graph
    graph = tw.Graph()
    graph.output("y", tw.attention(*(graph.input(name, (1, 2, 300, 80), "float16") for name in "qkv"), causal=True))
    yield graph
    (graph := tw.Graph()).output("y", tw.softmax(graph.input("x", (50, 700), "float16")))
    yield graph


def sources(info, others):
    """For each graph, the first schedule of each kind, and some `others` that differ most."""
    capabilities = info.capabilities
    capabilities = replace(capabilities, fragment_layout=LAYOUT if capabilities.fragment_access else None)
    for graph in graphs():
        for group in fusion.plan(graph.computation(), capabilities).groups:
            offered = kernels.schedules(group.body, capabilities)
            for kind in {each.kind for each in offered} - ({"direct", "streamed"} if capabilities.fragments else set()):
                some = [each for each in offered if each.kind == kind]
                for schedule in [some[0], *(each for each, _ in zip(most_varied(some), range(others), strict=False))]:
                    yield lower(blueprint_of(group, schedule, capabilities, 2), info.dialect)
    if capabilities.squad_memory:
        yield lower(squad_trial(capabilities.squad_memory)[0], info.dialect)


def test_every_helper_assembles(tmp_path):
    unused = {}
    for generation in ((7, 5), (9, 0)):
        info = device_info(generation)
        unused = {text: name for name, text in info.dialect.helpers.items() if "asm" in text} | unused
        for source in sources(info, 0):
            report = assemble(source.encode(), generation, tmp_path)
            assert "Performance Loss" not in report and "warning" not in report, report
            unused = {text: "" if text in source else name for text, name in unused.items()}
    assert not any(unused.values())


@pytest.mark.full
@pytest.mark.parametrize("generation", [(8, 0), (8, 9), (9, 0), (12, 0)])
def test_varied_schedules_assemble(generation, tmp_path):
    for source in sources(device_info(generation), 6 if generation == (9, 0) else 0):
        report = assemble(source.encode(), generation, tmp_path)
        assert "Performance Loss" not in report and "warning" not in report, report
