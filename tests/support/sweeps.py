"""The backends, and a mark for tests that take too long to run on each of them every time."""

import pytest

BACKENDS = ("opencl", "vulkan", "vulkan-direct")


def always_on(*names):
    """In place of the `backend` fixture: these in every run, and the others with --full."""
    backends = [pytest.param(name, marks=() if name in names else pytest.mark.full) for name in BACKENDS]
    return pytest.mark.parametrize("backend", backends)
