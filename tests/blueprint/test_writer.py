"""Writing, comparing, printing and verifying blueprints."""

from dataclasses import replace

import numpy as np
import pytest

from tileweld import LimitError
from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.index import Index
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.printer import show
from tileweld.blueprint.sampler import Sampler
from tileweld.blueprint.verify import InvalidBlueprint, verify
from tileweld.blueprint.writer import Writer, identifier

TEAMS = Capabilities(max_workgroup=8, workgroup_memory=1024)


def scale(name="scale", factor=2.0, dtype="float32", lanes=4, workgroup=1):
    k = Writer(name, 5, workgroup)
    x, y = (Sampler(k, k.buffer(name, access), np.dtype(dtype)) for access in ("read", "write"))
    with k.loop(3) as step:
        position = (k.group_id * 3 + step) * lanes + Index.lane(lanes)
        (total,) = k.all_reduce("add", [k.tanh(x.load(position, lanes) * factor)], workgroup)
        y.store(position, lanes, total)
    return k.finish()


def test_names_do_not_make_kernels_differ_but_every_bit_of_a_constant_does():
    assert scale("one") == scale("other")
    assert hash(scale("one")) == hash(scale("other"))
    assert scale(factor=0.0) != scale(factor=-0.0)
    assert scale(factor=float("nan")) == scale(factor=float("nan"))


def test_a_condition_joined_with_itself_is_itself():
    k = Writer("join", 5, 1)
    early, late = k.value(k.group_id) < 2, k.value(k.group_id) > 3
    assert (early | early).operand == (early & early).operand == early.operand != (early | late).operand


def test_a_blueprint_prints_its_structure():
    lines = show(scale()).splitlines()
    assert lines[0] == "kernel scale(read scale_0, write scale_1): grid 5 x 1, workgroup 1"
    assert any(line.startswith("  for %") and line.endswith("in range(3):") for line in lines)
    assert lines[-1].startswith("    scale_1[%")


@pytest.mark.parametrize("text", ["", "1st", "a */ b; //", "naïve", "x" * 500])
def test_any_name_becomes_an_identifier(text):
    name = identifier(text)
    assert name.isascii() and name.isidentifier() and len(name) < 50


@pytest.mark.parametrize("options", [{}, {"dtype": "float16", "lanes": 1}, {"lanes": 16, "workgroup": 8}])
def test_the_passes_leave_only_what_a_device_has(options):
    blueprint = scale(**options)
    verify(blueprint)
    with pytest.raises(InvalidBlueprint, match="the device lacks this"):
        verify(blueprint, TEAMS)
    verify(legalize(blueprint, TEAMS), TEAMS)


def test_a_long_grid_wraps_and_other_limits_are_refused():
    narrow = replace(TEAMS, max_groups=3)
    assert legalize(scale(workgroup=8), narrow).grid == (3, 2)
    for limit in ({"max_workgroup": 4}, {"workgroup_memory": 16}, {"max_iterations": 2}):
        small = replace(TEAMS, **limit)
        with pytest.raises(LimitError, match="the device allows"):
            verify(legalize(scale(workgroup=8), small), small)


SOURCE, TARGET = ir.Buffer(0, "read", "x"), ir.Buffer(1, "write", "y")
ZERO, ONE, VALUE = ir.Const(ir.I32, 0), ir.Const(ir.F32, 0x3F800000), ir.Value(1, ir.F32)
LOAD = ir.Load(VALUE, SOURCE, ZERO)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ((ir.Store(TARGET, ZERO, VALUE),), "not in scope"),
        ((ir.If(ir.Const(ir.BOOL, 1), (LOAD,)), ir.Store(TARGET, ZERO, VALUE)), "not in scope"),
        ((ir.Assign(ir.Variable(2, ir.F32), ONE),), "not in scope"),
        ((LOAD, LOAD), "defined twice"),
        ((ir.Store(SOURCE, ZERO, ONE),), "wrong types or memory"),
        ((ir.Load(VALUE, TARGET, ZERO),), "wrong types or memory"),
        ((ir.Load(VALUE, ir.Buffer(2, "read"), ZERO),), "wrong types or memory"),
        ((ir.Store(TARGET, ONE, ONE),), "wrong types or memory"),
        ((ir.Let(VALUE, "add", (ONE, ZERO)),), "wrong types or memory"),
        ((ir.Let(VALUE, "and", (ONE, ONE)),), "wrong types or memory"),
        ((ir.Let(VALUE, "conjugate", (ONE,)),), "wrong types or memory"),
        ((ir.If(ZERO, ()),), "wrong types or memory"),
    ],
)
def test_the_verifier_names_a_fault(body, fault):
    with pytest.raises(InvalidBlueprint, match=fault):
        verify(ir.Blueprint("broken", (SOURCE, TARGET), (), 1, (1, 1), body))
