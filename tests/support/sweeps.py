"""Marks for tests whose variants take too long for every run."""

import pytest

#: In place of the `backend` fixture: one backend always, and the others with --full.
other_backends_when_full = pytest.mark.parametrize(
    "backend", ["vulkan-direct", *(pytest.param(name, marks=pytest.mark.full) for name in ("opencl", "vulkan"))]
)
