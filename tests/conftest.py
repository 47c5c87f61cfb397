"""What every test gets: the backends, the markers, a cache of its own, and the Vulkan validators."""

import shutil

import pytest

from support.differential import poisoned  # noqa: F401
from support.sweeps import BACKENDS
from support.validation import Validation


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the exhaustive sweeps, which are marked `full`")
    parser.addoption("--torch", action="store_true", help="for tests/pytorch or tests/torch_device, which need PyTorch")
    parser.addoption("--validators", action="store_true", help="run under spirv-val and the Vulkan validation layer")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: an exhaustive sweep, which runs only with --full")
    config.addinivalue_line("markers", "validators: needs the Vulkan validators, and runs only with --validators")
    config.addinivalue_line("markers", "tools: needs what `./dev setup` installs, or a package index")
    if config.getoption("--validators"):
        config.pluginmanager.register(Validation(), "vulkan-validation")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name in ("pytorch", "torch_device") and not config.getoption("--torch")) or None


def pytest_collection_modifyitems(config, items):
    for marker in ("full", "validators"):
        if not config.getoption(marker):
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """Keeps the user's cache and choice of device out of the tests, and the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWELD_CACHE_DIR", str(cache := tmp_path_factory.mktemp("cache")))
        patch.delenv("TILEWELD_BACKEND", raising=False)
        patch.delenv("TILEWELD_DEVICE", raising=False)
        # With its features, `vulkan` runs the kernels of `vulkan-direct`. tests/vulkan has the tests of that.
        patch.setenv("TILEWELD_VULKAN_FEATURES", "0")
        yield cache


@pytest.fixture(autouse=True)
def _no_stored_programs(_private_environment):
    """Tests share kernels, but each compiles its own models, whichever tests came before."""
    shutil.rmtree(_private_environment / "programs", ignore_errors=True)


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    """A built-in backend's name. Nothing checks that it is available: if it is missing, the test must fail."""
    return request.param
