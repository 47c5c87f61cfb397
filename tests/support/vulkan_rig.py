"""Drives a Vulkan backend with blueprints as they are written, with no pass in between."""

import os
from contextlib import contextmanager
from itertools import count
from unittest import mock

import numpy as np

from tileweld.plugin import F32, I32, Blueprint, Buffer, Const, Launch, Let, Load, Store, Type, Value
from tileweld_vulkan import tileweld_backends

SCALARS = {"float32": "f32", "int32": "i32", "uint32": "u32"}


def integer(value):
    return Const(I32, value & 0xFFFFFFFF)


def real(value, lanes=1):
    return Const(Type("f32", lanes), int(np.float32(value).view(np.uint32)))


def as_bytes(array):
    return array.reshape(-1).view(np.uint8)


class Body:
    def __init__(self):
        self.statements = []
        self.ids = count()

    def add(self, statement):
        self.statements.append(statement)

    def value(self, type):
        return Value(next(self.ids), type)

    def let(self, op, type, *args):
        self.add(Let(result := self.value(type), op, args))
        return result

    def load(self, memory, type, index, bits=32):
        self.add(Load(result := self.value(type), memory, index, bits))
        return result

    def global_id(self, workgroup):
        first = self.let("mul", I32, self.let("group_x", I32), integer(workgroup))
        return self.let("add", I32, first, self.let("local_id", I32))

    @contextmanager
    def nested(self, make):
        outer, self.statements = self.statements, []
        yield
        outer.append(make(tuple(self.statements)))
        self.statements = outer

    def blueprint(self, buffers, workgroup=1, groups=1, shared=(), subgroup_size=0):
        return Blueprint(
            "test", tuple(buffers), tuple(shared), workgroup, (groups, 1), tuple(self.statements), subgroup_size
        )


def add_constant(size, addend=1.0):
    """y = x + addend, over a multiple of 4 float32s."""
    body, x, y = Body(), Buffer(0, "read", "x"), Buffer(1, "write", "y")
    index = body.global_id(4)
    body.add(Store(y, index, body.let("add", F32, body.load(x, F32, index), real(addend))))
    return body.blueprint([x, y], 4, size // 4)


def new_backend(name):
    """A backend as users get it, or with `vulkan/plain` the one that keeps to Vulkan 1.1."""
    name, _, plain = name.partition("/")
    backend = next(backend for backend in tileweld_backends() if backend.name == name)
    with mock.patch.dict(os.environ, TILEWELD_VULKAN_FEATURES="0"):
        if not plain:
            del os.environ["TILEWELD_VULKAN_FEATURES"]
        backend.devices()
    return backend


class Rig:
    def __init__(self, name):
        self.backend = new_backend(name)
        devices = self.backend.devices()
        index = min(range(len(devices)), key=lambda index: devices[index].capabilities.kind == "cpu")
        self.info, self.capabilities = devices[index], devices[index].capabilities
        self.runtime = self.backend.open(index)

    def upload(self, array):
        buffer = self.runtime.allocate(-(-array.nbytes // 16) * 16)
        self.runtime.write(buffer, as_bytes(np.ascontiguousarray(array)))
        return buffer

    def download(self, buffer, shape, dtype=np.float32):
        self.runtime.read(buffer, as_bytes(result := np.empty(shape, dtype)))
        return result

    def build(self, blueprint, binary=None):
        return self.runtime.build(self.backend.lower(blueprint, self.info), blueprint.signature, binary)

    def launch(self, blueprint, *buffers, waits=True):
        return Launch(self.build(blueprint), blueprint.signature, buffers, waits)

    def run(self, blueprint, *arrays):
        """Gives what the last array's buffer holds afterwards."""
        buffers = [self.upload(array) for array in arrays]
        self.runtime.record([self.launch(blueprint, *buffers)], (), ()).run((), ())
        return self.download(buffers[-1], arrays[-1].shape, arrays[-1].dtype)

    def map(self, op, dtype, *arrays, lanes=1):
        """Applies one operation to arrays whose size is a multiple of 16."""
        body = Body()
        sources = [Buffer(slot, "read") for slot in range(len(arrays))]
        target, index = Buffer(len(arrays), "write"), body.global_id(4)
        args = [body.load(s, Type(SCALARS[a.dtype.name], lanes), index) for s, a in zip(sources, arrays, strict=True)]
        result = np.zeros(arrays[0].size, dtype)
        body.add(Store(target, index, body.let(op, Type(SCALARS[result.dtype.name], lanes), *args)))
        return self.run(body.blueprint([*sources, target], 4, result.size // 4 // lanes), *arrays, result)
