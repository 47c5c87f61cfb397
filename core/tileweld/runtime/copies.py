"""Copies a device array into memory with other capacity, without a visit to the host."""

import math

import numpy as np

from tileweld.blueprint.expression import apply
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import I32, U32, Blueprint
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.writer import Writer
from tileweld.executable import Code
from tileweld.graph.tensor import MAX_ELEMENTS, Shape
from tileweld.plugin.backend import Launch
from tileweld.runtime.device import Device, DeviceArray
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.session import Built


def restride(array: DeviceArray, capacity: Shape) -> DeviceArray:
    session, itemsize = array._session, array._stored.itemsize
    with session.lock:
        block = session.block(math.prod(capacity) * itemsize)
        copy = DeviceArray(array.device, session, block, capacity, array.dtype, array._stored)
        copy.shape, copy._pending = array.shape, array._pending
        if array.size:
            # The shapes are data, and the grids grow sixteenfold, so that few kernels serve all arrays.
            most = min(16 ** max(4, -(-(array.size - 1).bit_length() // 4)), MAX_ELEMENTS - 2**20)
            built = _kernel(array.device, array.ndim, itemsize, most)
            shapes = np.array([array.size, *array.shape, *array._capacity, *capacity], np.int32)
            session.open().write(sizes := session.allocate(shapes.nbytes), as_bytes(shapes))
            launch = Launch(built.handle, built.code.signature, (sizes, array._block.buffer, block.buffer))
            session.open().record([launch], (), ()).run((), ())
    return copy


def _kernel(device: Device, rank: int, itemsize: int, most: int) -> Built:
    session, key = device._session(), f"restride {rank} {itemsize} {most}"
    if key not in session.copiers:
        workgroup = 1 << min(128, device.capabilities.max_workgroup).bit_length() - 1
        blueprint = legalize(_blueprint(rank, itemsize, most, workgroup), device.capabilities)
        text = device._backend.lower(blueprint, device._info)
        session.copiers[key] = session.kernel(Code(key, blueprint.signature, text))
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
