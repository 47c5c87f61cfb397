"""A kernel restored from what the driver compiled is the same kernel. On NVIDIA that is machine code, not PTX."""

import numpy as np

import tileweld as tw
from tileweld.plugin import Launch
from tileweld.runtime import select
from tileweld_opencl.assembler import Assembler


def test_a_kernel_runs_from_its_binary():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((200, 136), (136, 72)))
    g = tw.Graph()
    g.output("y", g.input("a", a.shape, "float16") @ g.input("b", b.shape, "float16"))
    (kernel,) = tw.compile(g, backend="opencl", cache=False).kernels
    code, signature = kernel.source.encode(), kernel.blueprint.signature

    runtime = select("opencl", None)._session().open()
    binary = runtime.binary(runtime.build(code, signature, None))
    assert (binary or b"").startswith(b"\x7fELF") or not runtime.dialect.ptx
    restored = runtime.build(b"no source" if binary else code, signature, binary)
    y = np.zeros((200, 72), np.float16)
    buffers = tuple(runtime.allocate(array.nbytes) for array in (a, b, y))
    for buffer, array in zip(buffers, (a, b, y), strict=True):
        runtime.write(buffer, array.view(np.uint8).ravel())
    runtime.record([Launch(restored, signature, buffers)], [], []).run([], [])
    runtime.read(buffers[2], y.view(np.uint8).ravel())
    assert np.array_equal(y, a.astype(int) @ b.astype(int))


def test_ptx_stays_where_it_cannot_be_assembled():
    runtime = select("opencl", None)._session().open()
    assert Assembler(runtime.context, runtime.device).finish(b"// not PTX at all\0") == b"// not PTX at all\0"
