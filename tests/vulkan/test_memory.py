"""Heaps, unified memory and the limit on allocations, with the memory of devices that CI doesn't have."""

import copy
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from support.vulkan_rig import Rig, add_constant, as_bytes
from tileweld.plugin import DeviceError, Transfer
from tileweld_vulkan import backends
from tileweld_vulkan.allocator import Allocator
from tileweld_vulkan.commands import CopyCommand
from tileweld_vulkan.heaps import CACHED, LOCAL, MAPPABLE, Heaps, MemoryType
from tileweld_vulkan.runtime import MAX_STAGING

MIB, GIB = 1 << 20, 1 << 30


def heaps(unified, sizes, *types):
    return Heaps([MemoryType(n, flags, heap, sizes[heap]) for n, (flags, heap) in enumerate(types)], unified)


def chosen(heaps, size, host=False, allowed=-1, **used):
    return [each.number for each in heaps.choices(size, host, allowed, Counter({0: used.get("first", 0)}))]


def test_a_discrete_gpu_keeps_to_its_own_memory():
    types = (0, 1), (LOCAL, 0), (MAPPABLE, 1), (MAPPABLE | CACHED, 1), (LOCAL | MAPPABLE, 2)
    card = heaps(False, (8 * GIB, 64 * GIB, 256 * MIB), *types)
    assert (card.unified, card.size) == (False, 8 * GIB)
    assert (chosen(card, GIB), chosen(card, GIB, host=True), chosen(card, 9 * GIB)) == ([1], [3], [])


def test_an_apu_goes_on_in_shared_memory():
    types = (LOCAL, 0), (MAPPABLE, 1), (LOCAL | MAPPABLE, 0), (MAPPABLE | CACHED, 1), (LOCAL | MAPPABLE | 0xC0, 0)
    apu = heaps(True, (256 * MIB, 8 * GIB), *types)
    assert apu.size == 8 * GIB + 256 * MIB
    assert (chosen(apu, MIB), chosen(apu, GIB), chosen(apu, MIB, first=256 * MIB)) == ([2, 1], [1], [1])
    assert chosen(apu, MIB, allowed=0b11001) == [0, 3]


def test_a_device_with_no_heap_of_its_own_uses_the_hosts():
    bare = heaps(False, (4 * GIB,), (MAPPABLE, 0))
    assert (bare.unified, bare.size, chosen(bare, GIB)) == (True, 4 * GIB, [0])


@pytest.fixture
def rig_with(monkeypatch):
    """Opens the real device, with other heaps over the memory type that its staging uses."""
    rigs = []

    def rig_with(name, unified, *types):
        adapter = copy.copy(backends._adapters()[0])
        number = adapter.heaps.choices(16, True, -1, Counter())[0].number
        adapter.heaps = Heaps([MemoryType(number, *each) for each in types], unified)
        monkeypatch.setattr(backends, "_adapters", lambda: (adapter,))
        rigs.append(Rig(name))
        return rigs[-1]

    yield rig_with
    for rig in rigs:
        rig.runtime.close()


def test_buffers_beyond_an_apus_own_heap_work_and_give_their_room_back(rig_with, name):
    rig = rig_with(name, True, (LOCAL, 0, 20 * MIB), (MAPPABLE | CACHED, 1, 60 * MIB))
    assert rig.info.memory == 80 * MIB
    for seed in range(3):
        arrays = np.random.default_rng(seed).random((4, 2 * MIB), np.float32)
        buffers = [rig.upload(array) for array in arrays]
        rig.runtime.launch(rig.launch(add_constant(1024), buffers[0], buffers[3]))
        arrays[3, :1024] = arrays[0, :1024] + 1
        assert np.array_equal([rig.download(buffer, 2 * MIB) for buffer in buffers], arrays)
        with pytest.raises(DeviceError, match="out of memory"):
            rig.runtime.allocate(48 * MIB)
        del buffers


@pytest.mark.parametrize("size", [1 << 16, MAX_STAGING + 64])
@pytest.mark.parametrize(
    "unified, flags, copied",
    [(True, MAPPABLE | CACHED, set()), (True, MAPPABLE, {"out"}), (False, MAPPABLE | CACHED, {"in", "out"})],
)
def test_only_memory_that_the_host_cant_use_is_staged(rig_with, monkeypatch, unified, flags, copied, size):
    rig = rig_with("vulkan-direct", unified, (LOCAL | flags, 0, GIB))
    driver, seen = rig.runtime.queue.driver, []
    encode = driver.encode
    monkeypatch.setattr(driver, "encode", lambda commands: seen.extend(commands) or encode(commands))
    x, y = rig.runtime.allocate(size), rig.runtime.allocate(size)
    launch = rig.launch(add_constant(1024), x, y)
    queued = rig.runtime.record([launch] * 20, [Transfer(x, size)], [])
    waited = rig.runtime.record([launch], [Transfer(x, size)], [Transfer(y, size)])
    a, b = np.random.default_rng(0).random((2, size // 4), np.float32)
    queued.run([as_bytes(a)], [])
    finish = rig.runtime.start_reading([Transfer(y, 4096)])
    waited.run([as_bytes(b)], [as_bytes(got := np.empty_like(b))])
    assert np.array_equal(finish()[0].view(np.float32), a[:1024] + 1) and np.array_equal(got[:1024], b[:1024] + 1)
    copies = [each for each in seen if isinstance(each, CopyCommand) and each.size != 4096]
    assert {"in" if each.target is x.resource else "out" for each in copies} == copied


@pytest.mark.parametrize("size", [5 * MIB, 13 * MIB, 40 * MIB])
def test_a_whole_device_fills_within_the_limit_on_allocations(size):
    adapter = SimpleNamespace(
        limits=SimpleNamespace(maxMemoryAllocationCount=4096), heaps=SimpleNamespace(size=192 * GIB)
    )

    class Block:
        host_writes = host_reads = False

    allocator = Allocator(adapter, lambda size, host: Block())
    buffers = [allocator.allocate(size, False) for _ in range(min(192 * GIB // size, 12_000))]
    assert len({(buffer.block, buffer.offset) for buffer in buffers}) == len(buffers) > 4096 > allocator.blocks
    with pytest.raises(DeviceError, match="4,096 allocations"):
        for _ in range(4096):
            allocator.allocate(16, True)
