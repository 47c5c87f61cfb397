"""These tests run in the environment that has PyTorch, and in processes of their own: the device changes PyTorch."""

import os

import pytest
import torch
import torch.utils._device

import tileweld.torch
from tileweld.torch import failures

#: A process has one device. By default it is the quickest to compile.
BACKEND = os.environ.get("TILEWELD_BACKEND", "vulkan-direct")
tileweld.torch.configure(BACKEND)
# PyTorch lists its factories once. That mustn't happen while `transformers` has replaced `linspace`.
torch.utils._device._device_constructors()


@pytest.fixture(autouse=True)
def _fresh():
    tileweld.torch.configure(fallback=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    failures.untold.clear()
