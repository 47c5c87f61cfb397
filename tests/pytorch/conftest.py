"""These tests run in the environment that has PyTorch. tests/conftest.py leaves them out without --torch."""

import pytest
import torch

from tileweld import torch_backend


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setenv("TILEWELD_BACKEND", "vulkan-direct")  # The quickest to compile.
    monkeypatch.setattr(torch_backend, "_warned", set())
    torch.compiler.reset()
    torch.manual_seed(0)
