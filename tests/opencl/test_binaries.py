"""A kernel restored from what the driver compiled is the same kernel. On NVIDIA that is machine code, not PTX."""

from unittest.mock import Mock

import numpy as np
import pytest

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


@pytest.mark.parametrize(("target", "options"), [(b"sm_90", []), (b"sm_90a", [(9, 65626)])])
def test_the_linker_is_told_of_a_target_with_more_features(target, options):
    """The numbers are CU_JIT_TARGET and CU_TARGET_COMPUTE_90A."""
    assembler, cuda = Assembler(None, None), Mock()
    assembler._cuda, assembler._thread.context, assembler._works = cuda, Mock(), True
    for name in ("cuCtxPushCurrent_v2", "cuLinkCreate_v2", "cuLinkAddData_v2"):
        getattr(cuda, name).return_value = 0
    cuda.cuLinkComplete.return_value = 1
    assembler.finish(b"//\n.version 8.0\n.target " + target + b", texmode_independent\n")
    count, names, values, _ = cuda.cuLinkCreate_v2.call_args.args
    assert [*zip(names[:count], values[:count], strict=True)] == options
