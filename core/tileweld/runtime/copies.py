"""Copies a device array into the form that a Program takes, without a visit to the host."""

import math

import numpy as np

from tileweld.blueprint.expression import apply
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import I32, U32, Blueprint
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import INT32, INT64
from tileweld.executable import Code, Dispatch, Executable, Memory, Port, Slot
from tileweld.graph.tensor import MAX_ELEMENTS, Shape
from tileweld.plugin.backend import Launch
from tileweld.runtime.device import Device, DeviceArray
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.launcher import Arguments, Launcher
from tileweld.runtime.loading import Loaded
from tileweld.runtime.session import Built


def restride(array: DeviceArray, capacity: Shape) -> DeviceArray:
    """Into memory with another capacity."""
    session, itemsize = array._session, array._stored.itemsize
    # An int64's two words count as one more axis.
    words = (2,) if itemsize == 8 else ()
    size = array.size * math.prod(words)
    with session.lock:
        block = session.block(math.prod(capacity) * itemsize)
        copy = DeviceArray(array.device, session, block, capacity, array.dtype, array._stored)
        copy.shape, copy._pending = array.shape, array._pending
        if array.size:
            # The shapes are data, and the grids grow sixteenfold, so that few kernels serve all arrays.
            most = min(16 ** max(4, -(-(size - 1).bit_length() // 4)), MAX_ELEMENTS - 2**20)
            built = _kernel(array.device, array.ndim + len(words), min(itemsize, 4), most)
            shapes = np.array([size, *array.shape, *words, *array._capacity, *words, *capacity, *words], np.int32)
            session.open().write(sizes := session.allocate(shapes.nbytes), as_bytes(shapes))
            launch = Launch(built.handle, built.code.signature, (sizes, array._block.buffer, block.buffer))
            session.open().record([launch], (), ()).run((), ())
    return copy


def widened(array: DeviceArray) -> DeviceArray:
    """An int64 array that lies in one word for each element, in two."""
    session, count = array._session, math.prod(array._capacity)
    with session.lock:
        if array._widened is None:
            # A launcher keeps its recordings, so a loop that feeds indices back allocates and records nothing.
            if (launcher := session.copiers.get(key := f"widen {count}")) is None:
                launcher = session.copiers[key] = _widener(array.device, key, count)
            words = launcher.on_device(Arguments([array._block], [], [array]))[0]["words"]
            words._capacity, words.shape = array._capacity, array.shape
            array._widened = words
        return array._widened


def _widener(device: Device, key: str, count: int) -> Launcher:
    workgroup = _workgroup(device)
    k = Writer("widen", max(1, -(-count // workgroup)), workgroup)
    source, target = k.buffer("source", "read"), k.buffer("target", "write")
    number = k.group_id * workgroup + k.local_id
    with k.when(k.inside(number, max(count, 1))):
        number = k.assume(number, max(count, 1))
        low = k.read(source, I32, number)
        k.write(target, number * 2, low)
        k.write(target, number * 2 + 1, low >> 31)
    slots = (Slot("input", 0), Slot("result", 0))
    dispatch = Dispatch(_code(device, key, k.finish()), slots, True, "widen", (), 12 * count, 0)
    given, made = Port("word", (count,), INT32, INT64, 4 * count), Port("words", (count,), INT64, INT64, 8 * count)
    executable = Executable((given,), (made,), (), (dispatch,), (), Memory(0, 0, 4 * count, 8 * count, 12 * count))
    return Launcher(device, Loaded(device._session(), executable, ()))


def _workgroup(device: Device) -> int:
    return 1 << min(128, device.capabilities.max_workgroup).bit_length() - 1


def _code(device: Device, key: str, blueprint: Blueprint) -> Code:
    legal = legalize(blueprint, device.capabilities)
    return Code(key, legal.signature, device._backend.lower(legal, device._info))


def _kernel(device: Device, rank: int, itemsize: int, most: int) -> Built:
    session, key = device._session(), f"restride {rank} {itemsize} {most}"
    if key not in session.copiers:
        session.copiers[key] = session.kernel(_code(device, key, _blueprint(rank, itemsize, most, _workgroup(device))))
    return session.copiers[key]


def _blueprint(rank: int, itemsize: int, most: int, workgroup: int) -> Blueprint:
    k = Writer("restride", -(-most // workgroup), workgroup)
    sizes, source, target = k.buffer("sizes", "read"), k.buffer("source", "read"), k.buffer("target", "write")
    count, *extents = (k.read(sizes, I32, Index(at)) for at in range(1 + 3 * rank))
    number = k.value(k.group_id * workgroup + k.local_id)
    k.only_if(number < count)
    places, strides = [k.constant(0, "i32")] * 2, [k.constant(1, "i32")] * 2
    for axis in reversed(range(rank)):
        extent, *capacities = extents[axis::rank]
        outer = apply("div", number, extent)
        places = [place + (number - outer * extent) * stride for place, stride in zip(places, strides, strict=True)]
        strides, number = [stride * capacity for stride, capacity in zip(strides, capacities, strict=True)], outer
    old, new = (k.index(place, 0, MAX_ELEMENTS) for place in places)
    k.write(target, new, k.read(source, U32, old, 8 * itemsize), 8 * itemsize)
    return k.finish()
