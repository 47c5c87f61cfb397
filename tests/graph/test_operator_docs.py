"""Keeps the operator lists of the docs true. A failure shows the row that belongs there."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tileweld as tw
from tileweld.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from tileweld.frontends.onnx.converters import CONVERTERS
from tileweld.frontends.onnx.functions import FUNCTIONS
from tileweld.graph import ops

DOCS = Path(__file__).parents[2] / "docs"
OPERATORS = sorted(set(ops.__all__) & set(tw.__all__) - {"GemmConfig"})
#: A group's name stands for its types. The larger ones come first.
GROUPS = {"all": DTYPES, "numbers": NUMBERS, "floats": FLOATS, "integers": INTEGERS}

#: Values for the required parameters that aren't tensors of the type under test.
ARGUMENTS = {
    "axes": (3, 2, 1, 0),
    "block": 2,
    "condition": True,
    "config": tw.GemmConfig(),
    "depth": 3,
    "dtype": "int32",
    "k": 2,
    "indices": [0],
    "scale": 0.5,
    "sections": 2,
    "shape": (4, 4, 4, 4),
    "starts": [0],
    "stops": [1],
    "widths": 1,
    "window": 2,
}


def accepts(name, dtype):
    x = tw.Graph().constant(np.ones((4, 4, 4, 4)), dtype)
    given = ARGUMENTS | {"tensors": [x, x]} | ({"a": 1, "b": 1} if name == "affine" else {})
    given |= {"indices": x} if name == "one_hot" else {}
    given |= {"indices": np.zeros(x.shape, int)} if name in ("scatter", "take_along_axis") else {}
    given |= {"indices": [[0]] * 4} if name == "scatter_nd" else {}
    given |= {"k": x} if name == "attention" else {}
    given |= {"words": x[0, 0], "scales": np.ones((4, 1)), "zero_points": 8} if name == "dequantize_blocks" else {}
    if name == "decode_blocks":
        given |= {"blocks": tw.Graph().constant(np.ones(20 if dtype == "uint8" else 5), dtype), "format": "Q4_1"}
        given |= {"shape": (32,)}
    parameters = inspect.signature(getattr(tw, name)).parameters.values()
    arguments = {p.name: given.get(p.name, x) for p in parameters if p.default is p.empty}
    try:
        if name == "einsum":
            tw.einsum("...j,...j", x, x)
        else:
            getattr(tw, name)(**arguments, **({"scale": 2} if name == "resize" else {}))
    except tw.GraphError:
        return False
    return True


def row(name):
    function = getattr(tw, name)
    parameters = inspect.signature(function).parameters.values()
    call = ", ".join(str(p.replace(annotation=p.empty)) for p in parameters).replace("'", '"')
    types, groups = [dtype for dtype in DTYPES.names if accepts(name, dtype)], []
    assert types, name
    for title, group in GROUPS.items():
        if set(group.names) <= set(types):
            types, groups = [dtype for dtype in types if dtype not in group.names], [*groups, title]
    return f"| `{name}({call})` | {', '.join(groups + types)} | {function.__doc__} |"


def documented():
    return {m[1]: m[0] for m in re.finditer(r"^\| `(\w+)\(.*", (DOCS / "operators.md").read_text("utf-8"), re.M)}


def test_the_tables_list_the_public_operators():
    assert sorted(documented()) == OPERATORS
    assert set(ops.__all__) - set(tw.__all__) == {"index"}


@pytest.mark.parametrize("name", OPERATORS)
def test_signature_types_and_meaning(name):
    assert documented().get(name) == row(name)


def test_the_list_of_onnx_operators():
    listed = (DOCS / "onnx.md").read_text("utf-8").split("## Operators\n\n")[1].split("\n\n")[0]
    others = (DOCS / "onnx.md").read_text("utf-8").split("(`com.microsoft`):\n\n")[1].split("\n\n")[0]
    names = re.findall(r"\w+", listed) + [f"com.microsoft.{name}" for name in re.findall(r"\w+", others)]
    assert names == sorted(CONVERTERS | FUNCTIONS)
