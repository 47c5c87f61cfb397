import pytest

from support.vulkan_rig import Rig


@pytest.fixture(scope="module", params=["vulkan-direct", "vulkan", "vulkan/plain"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def rig(name):
    rig = Rig(name)
    yield rig
    rig.runtime.close()


@pytest.fixture(scope="module", params=["vulkan-direct", "vulkan"])
def featured(request):
    """A device with all of its optional features."""
    rig = Rig(request.param)
    yield rig
    rig.runtime.close()
