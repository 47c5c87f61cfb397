"""The onnx package's node tests. Each gives the right result, or one of the refusals listed here."""

import re

import pytest

import tileweld as tw
from support.onnx_cases import compare, feeds_of, node_cases
from tileweld.frontends.onnx.converters import CONVERTERS
from tileweld.fusion.simplify import simplify
from tileweld.graph.reference import evaluate

#: Patterns of cases' names, and what each refusal says.
REFUSED = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "ONNX Runtime disagree",
    "convtranspose_3d": "along 1 or 2 axes only",
    "maxpool_with_argmax": "MaxPool with the output Indices",
    "mod_.*float": "Mod only for integers",
    "training_dropout(_default)?(_mask)?$": "training mode",
}


def refusal(name):
    return next((message for pattern, message in REFUSED.items() if re.match(f"test_{pattern}", name)), None)


def cases_of(op_type):
    cases = node_cases()
    return [
        c for name, c in cases.items() if cases[name.partition("_expanded")[0]].model.graph.node[0].op_type == op_type
    ]


def test_over_nine_in_ten_are_not_refused():
    names = list(node_cases())
    assert len(names) > 600
    assert sum(refusal(name) is None for name in names) > 0.9 * len(names)


@pytest.mark.parametrize("op_type", sorted(CONVERTERS))
def test_reference_before_and_after_simplifying(op_type):
    assert cases_of(op_type)
    for case in cases_of(op_type):
        feeds = feeds_of(case)
        if message := refusal(case.name):
            with pytest.raises(tw.ModelError, match=message):
                tw.load(case.model).graph(feeds)
            continue
        graph = tw.load(case.model).graph(feeds)
        feeds = {name: feeds[name] for name in graph.inputs}
        compare(case, tw.reference(graph, feeds), exact_types=False)
        compare(case, evaluate(simplify(graph.computation()), feeds), exact_types=False)


@pytest.mark.parametrize("op_type", sorted(CONVERTERS))
@pytest.mark.parametrize(
    "name", ["vulkan-direct", *(pytest.param(name, marks=pytest.mark.full) for name in ("opencl", "vulkan"))]
)
def test_on_a_device(name, op_type):
    for case in cases_of(op_type):
        if not refusal(case.name):
            with tw.load(case.model, backend=name) as model:
                compare(case, model.run(feeds_of(case)))
