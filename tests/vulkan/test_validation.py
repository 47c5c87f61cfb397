"""Planted faults, which prove that the validators are listening."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.vulkan_rig import Body, add_constant, integer, new_backend
from tileweld.plugin import F32, Buffer, Store

pytestmark = pytest.mark.validators


@pytest.mark.parametrize("waits", [True, False])
def test_the_layer_finds_a_missing_barrier(rig, validation, waits):
    a, b, c = (rig.upload(np.zeros(64, np.float32)) for _ in range(3))
    launches = [rig.launch(add_constant(64), a, b), rig.launch(add_constant(64), b, c, waits=waits)]
    rig.runtime.record(launches, (), ()).run((), ())
    rig.runtime.synchronize()
    complaints = validation.take()
    assert complaints == "" if waits else "READ-AFTER-WRITE" in complaints.replace("_", "-")


def test_the_layer_listens_in_child_processes():
    script = """
from support.vulkan_rig import *
rig = Rig("vulkan-direct")
a, b = rig.runtime.allocate(256), rig.runtime.allocate(256)
rig.runtime.record([rig.launch(add_constant(64), a, b), rig.launch(add_constant(64), b, a, waits=False)], (), ())
"""
    assert "SYNC-HAZARD" in subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True
    )


def test_spirv_val_sees_what_is_lowered(validation):
    body, out = Body(), Buffer(0, "write")
    body.add(Store(out, integer(0), body.let("neg", F32, body.let("floor", F32, body.let("sqrt", F32, integer(1))))))
    backend = new_backend("vulkan-direct")
    backend.lower(body.blueprint([out]), backend.devices()[0])
    assert "error" in validation.take()


def test_the_driver_has_matrix_units(featured):
    """Without them, the tests of fragments would pass with nothing to test."""
    assert {shape.element for shape in featured.capabilities.fragments} == {"f16", "i8", "u8"}
