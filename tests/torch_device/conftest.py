"""These tests run in the environment that has PyTorch, and in processes of their own: the device changes PyTorch."""

import os
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.utils._device

import tileweld.torch
from tileweld.runtime.session import Session
from tileweld.torch import failures

#: A process has one device. By default it is the quickest to compile.
BACKEND = os.environ.get("TILEWELD_BACKEND", "vulkan-direct")
tileweld.torch.configure(BACKEND)
tileweld.torch.wait_for_extension()
# PyTorch lists its factories once. That mustn't happen while `transformers` has replaced `linspace`.
torch.utils._device._device_constructors()


@pytest.fixture(autouse=True)
def _fresh():
    tileweld.torch.configure(fallback=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    failures.untold.clear()


@pytest.fixture
def buffers(monkeypatch):
    """Counts the bytes of the buffers that are made from now on, and alive: of tensors, Programs and pools alike."""
    seen, allocate = SimpleNamespace(sizes={}, peak=0), Session.allocate

    def counted(session, size):
        buffer = allocate(session, size)
        seen.sizes[id(buffer)] = size
        weakref.finalize(buffer, seen.sizes.pop, id(buffer))
        seen.peak = max(seen.peak, sum(seen.sizes.values()))
        return buffer

    monkeypatch.setattr(Session, "allocate", counted)
    return seen
