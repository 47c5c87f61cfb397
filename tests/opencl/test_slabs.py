"""Buffers that share an allocation never overlap, and their room comes back."""

import random

import numpy as np

from tileweld.runtime import select
from tileweld_opencl import slabs


def test_buffers_keep_their_bytes_as_others_come_and_go(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB", 1 << 16)
    runtime, draw, live = select("opencl", None)._session().open(), random.Random(0), {}
    shared = slabs.Slabs(runtime.context, runtime.device.mem_base_addr_align // 8)
    for number in range(600):
        if len(live) > 20:
            del live[draw.choice(list(live))]
        data = np.full(draw.randrange(16, 8000, 16), number % 251, np.uint8)
        live[number] = shared.allocate(data.size), data
        runtime.write(*live[number])
        assert len(shared._gaps) <= 4
    for number in list(live):
        runtime.read(live[number][0], got := np.empty_like(live[number][1]))
        assert np.array_equal(got, live.pop(number)[1])
    shared.sweep()
    assert list(shared._gaps.values()) == [[(0, 1 << 16)]]
