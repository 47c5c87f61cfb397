"""The host's copies to and from staging memory."""

import subprocess
import sys

import numpy as np
import pytest

from tileweld_vulkan import transfers
from tileweld_vulkan.transfers import SHARE, copy_bytes


@pytest.mark.parametrize("size", [0, 5, 2 * SHARE - 1, 2 * SHARE, 3 * SHARE + 1, 5 * SHARE + 259])
def test_a_copy_fills_its_target_and_nothing_more(size, monkeypatch):
    monkeypatch.setattr(transfers, "_MAX_THREADS", 4)
    source, room = np.random.default_rng(size).integers(1, 256, size, np.uint8), np.zeros(size + 600, np.uint8)
    copy_bytes(room[300:-300], source)
    assert np.array_equal(room, np.pad(source, 300))


def test_a_large_copy_works_while_the_interpreter_exits():
    code = """
import atexit
import numpy as np
from tileweld_vulkan import transfers
transfers._MAX_THREADS = 4
source = np.random.default_rng(0).integers(1, 256, 5 * transfers.SHARE, np.uint8)
target = np.zeros_like(source)
atexit.register(lambda: print(transfers.copy_bytes(target, source) or np.array_equal(target, source)))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "True", done.stderr
