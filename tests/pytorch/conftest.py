"""These tests run in the environment that has PyTorch. tests/conftest.py leaves them out without --torch."""

import pytest
import torch

from tileweld.dynamo import runner


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setenv("TILEWELD_BACKEND", "vulkan-direct")  # The quickest to compile.
    monkeypatch.setattr(runner, "_warned", set())
    torch.compiler.reset()
    torch.manual_seed(0)
