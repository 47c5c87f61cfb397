"""The suite's own parts: what it covers, and how it judges an element."""

import re
from fnmatch import fnmatchcase
from typing import get_args

import numpy as np
import pytest

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentLayout, FragmentShape
from tileweld.blueprint.operations import OPERATIONS
from tileweld.conformance import bounds, cases
from tileweld.conformance.comparison import Record, agreement
from tileweld.conformance.quick import QUICK
from tileweld.conformance.result import Evidence
from tileweld.conformance.switches import SWITCHES, switched
from tileweld.graph import ops

NAMES = [case.name for case in cases()]


def has_cases(prefix):
    return any(f"{name}/".startswith(f"{prefix}/") for name in NAMES)


def test_names_need_no_quoting():
    assert all(re.fullmatch(r"[a-z0-9_/]+", name) for name in NAMES)


def test_every_pattern_of_the_quick_subset_names_a_case():
    assert [pattern for pattern in QUICK if not any(fnmatchcase(name, pattern) for name in NAMES)] == []


def test_every_instruction_has_a_case():
    families = {
        "Declare": "variable",
        "Read": "variable",
        "Assign": "variable",
        "AllReduce": "all_reduce",
        "Let": "add",
    }
    families |= {"CopyCommit": "copy", "CopyWait": "copy", "FragmentLoad": "mma", "FragmentStore": "mma"}
    families |= {"SquadProduct": "squad_product", "SquadWait": "squad_product"}
    statements = [families.get(kind.__name__, kind.__name__.lower()) for kind in get_args(ir.Statement)]
    assert [name for name in (*OPERATIONS, *statements) if not has_cases(f"instruction/{name}")] == []


def test_every_operator_has_a_case():
    families = {"pack_lhs": "pack", "pack_rhs": "pack", "GemmConfig": "gemm_config", "index": "slice"}
    assert [name for name in ops.__all__ if not has_cases(f"operator/{families.get(name, name)}")] == []


def test_every_optional_capability_has_a_switch():
    rich = Capabilities(
        max_workgroup=256,
        workgroup_memory=4096,
        vector_width=4,
        narrow_storage=True,
        half_conversion=True,
        dot4=True,
        dot2=True,
        subgroup_size=32,
        fragments=(FragmentShape("f16", 8, 8, 8),),
        fragment_access=True,
        fragment_scaling=True,
        fragment_layout=FragmentLayout(((0, 1),), ((0, 0),)),
        async_copy=True,
        squad_memory=4096,
        live_sizes=True,
        functions=frozenset({"exp"}),
    )
    steering_and_limits = {
        "kind",
        "compute_units",
        "lockstep",
        "unit_memory",
        "reassociates",
        "registers",
        "fast_workgroup_memory",
        "hides_layout",
    } | {name for name in vars(rich) if name.startswith("max_")}
    assert all(vars(rich)[name] != vars(Capabilities())[name] for name in vars(rich).keys() - steering_and_limits)
    assert switched(rich, "minimal") == Capabilities()
    assert switched(rich, "+".join(name for name in SWITCHES if name.startswith("no-"))) == Capabilities()


@pytest.mark.parametrize(
    ("got", "want", "wrong"),
    [
        (1 + 2**-23, 1, 0),
        (1 + 2**-21, 1, 1),
        (np.nan, 1, 1),
        (1, np.nan, 1),
        (np.nan, np.nan, 0),
        (np.inf, np.inf, 0),
        (3e38, np.inf, 1),
        (np.inf, 3e38, 1),
        (np.inf, 1e39, 0),
        (0, 1e-39, 0),
        (0, 1e-37, 1),
    ],
)
def test_an_element_within_two_ulp(got, want, wrong):
    with np.errstate(all="ignore"):
        assert bounds.worst_element(np.float32([got]), bounds.exact([float(want)]).widen(2))[0] == wrong


def test_one_wrong_element_among_a_million_is_found():
    want = np.random.default_rng(0).normal(size=(1000, 1000))
    got = want.astype(np.float32)
    got[7, 3] *= 1 + 2.0**-20
    got[617, 42] *= 1 + 2.0**-18
    assert bounds.worst_element(got, bounds.exact(want).widen(2)) == (2, (617, 42))


def test_either_side_of_a_step_passes_only_near_it():
    floors = bounds.through(np.floor, bounds.exact([3.0, 3.0, 3.01]).widen(1))
    assert bounds.worst_element(np.float32([2, 3, 2]), floors) == (1, (2,))


def test_the_bound_of_a_sum_holds_in_any_order_and_excludes_a_missing_term():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0.5, 1, (50, 4096)).astype(np.float32), rng.uniform(0.5, 1, 4096).astype(np.float32)
    want = bounds.bilinear(np.matmul, bounds.exact(a), bounds.exact(b), 4096)
    for total in (np.cumsum(a * b, 1)[:, -1], np.cumsum(np.sort(a * b), 1)[:, -1], a @ b):
        assert bounds.worst_element(total, want)[0] == 0
    assert bounds.worst_element(a[:, 1:] @ b[1:], want)[0] == 50


def test_results_are_compared_by_their_bounds_and_only_on_equal_inputs():
    def record(**cases):
        evidence = {name: Evidence(q, str(v), np.array([v]), np.array([0.5])) for name, (q, v) in cases.items()}
        return Record("", "", evidence)

    found = agreement(
        record(same=("q", np.nan), near=("q", 1), far=("q", 1), other=("q", 1), alone=("q", 1)),
        record(same=("q", np.nan), near=("q", 1.5), far=("q", 1.6), other=("r", 1)),
    )
    assert vars(found) == {"identical": ["same"], "close": ["near"], "different": ["far"], "incomparable": ["other"]}
