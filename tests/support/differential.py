"""What the differential tests share: their seeds, and device memory that holds NaN until it is written."""

import os

import numpy as np
import pytest

from support.sweeps import BACKENDS
from tileweld.compiler.background import Job
from tileweld.runtime import general
from tileweld.runtime.session import Session


def seeds(quick, full):
    """Each seed has a backend. TILEWELD_FIRST_SEED moves them all, for a search beyond the usual ones."""
    first = int(os.environ.get("TILEWELD_FIRST_SEED", 0))
    cases = [
        pytest.param(first + at, "vulkan-direct")
        if at < quick
        else pytest.param(first + at, _backend(at), marks=pytest.mark.full)
        for at in range(full)
    ]
    return pytest.mark.parametrize(("seed", "backend"), cases)


def _backend(number):
    # OpenCL's CPU drivers take the longest to compile.
    return (*BACKENDS, *["vulkan-direct"] * 3)[number % 6]


def settle():
    """Waits until nothing is being specialized."""
    if job := Job.running:
        job.wait()


def specialize(run):
    """Repeats a run until its shape counts as a frequent one, and waits for its kernels."""
    settle()
    for _ in range(8):
        run()
    settle()


@pytest.fixture
def poisoned(monkeypatch):
    """Bytes of all ones are NaN in each float type. They fill new buffers, and the capacity past an input's length."""
    allocate = Session.allocate

    def spoilt_buffer(session, size):
        with session.lock:
            buffer = allocate(session, size)
            if size:
                session.open().write(buffer, np.full(size, 255, np.uint8))
        return buffer

    def spoilt_capacity(array, capacity):
        result = np.empty(capacity, array.dtype)
        result.reshape(-1).view(np.uint8)[:] = 255
        result[tuple(map(slice, array.shape))] = array
        return result

    monkeypatch.setattr(Session, "allocate", spoilt_buffer)
    monkeypatch.setattr(general, "with_capacity", spoilt_capacity)
