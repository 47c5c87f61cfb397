"""What is made of devices that CI doesn't have."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

from support.vulkan_rig import Rig, add_constant
from tileweld_vulkan import backends
from tileweld_vulkan.spirv import SpirvDialect


@pytest.fixture
def adapter():
    return copy.copy(backends._adapters()[0])


def test_a_gpu_that_states_no_compute_units_gets_an_estimate(adapter):
    adapter.is_cpu, adapter.extensions = False, set()
    capabilities = adapter.capabilities(features=True)
    assert (capabilities.kind, capabilities.compute_units) == ("gpu", 16)


def test_subgroups_that_may_vary_are_used_only_where_they_can_be_pinned(adapter):
    size = adapter.capabilities(features=True).subgroup_size
    adapter._sizes = SimpleNamespace(
        minSubgroupSize=size // 2, maxSubgroupSize=size, maxComputeWorkgroupSubgroups=4, requiredSubgroupSizeStages=-1
    )
    pinned = adapter.capabilities(features=True)
    assert (pinned.subgroup_size, pinned.max_workgroup) == (size, 4 * size)
    assert adapter.capabilities(features=False).subgroup_size == 0
    adapter.features = adapter.features - {"computeFullSubgroups"}
    loose = adapter.capabilities(features=True)
    assert (loose.subgroup_size, loose.fragments) == (0, ())


def test_a_bare_gpu_runs_and_times_kernels(adapter, name, monkeypatch):
    """It has no extension, feature or timestamps, and its fences are polled."""
    adapter.is_cpu, adapter.extensions, adapter.features, adapter.timestamp_bits = False, set(), set(), 0
    adapter._floats, adapter._fragments = adapter._query("FloatControlsProperties", "absent"), ()
    monkeypatch.setattr(backends, "_adapters", lambda: (adapter,))
    rig, x = Rig(name), np.arange(64, dtype=np.float32)
    assert rig.info.dialect == SpirvDialect(keeps_loops=True)
    y = rig.runtime.allocate(256)
    timing = rig.runtime.record([rig.launch(add_constant(64), rig.upload(x), y)], (), ()).time()
    assert timing.seconds > 0 and np.array_equal(rig.download(y, 64), x + 1)
