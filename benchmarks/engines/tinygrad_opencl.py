"""tinygrad on OpenCL: its ONNX runner under TinyJit, untuned, with the input on the device."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from tinygrad import Device, Tensor, TinyJit
from tinygrad.helpers import DEV
from tinygrad.nn.onnx import OnnxRunner

from benchmarks import timing
from benchmarks.context import Context
from benchmarks.engines import Prepared
from benchmarks.workloads import Network


def _use_the_systems_loader() -> None:
    """tinygrad searches a few folders itself, and may find a second OpenCL loader that doesn't know the GPU."""
    with suppress(OSError):
        ctypes.CDLL("libOpenCL.so.1")
        if found := re.search(r"/.*/libOpenCL\.so.*", Path("/proc/self/maps").read_text()):
            os.environ.setdefault("OPENCL_PATH", found[0])


def _prefer_a_gpu() -> None:
    """tinygrad looks only at the first platform, which may be PoCL's."""
    from tinygrad.runtime.autogen import opencl
    from tinygrad.runtime.ops_cl import CLDevice

    count = ctypes.c_uint32()
    opencl.clGetPlatformIDs(0, None, count)
    opencl.clGetPlatformIDs(count.value, platforms := (opencl.cl_platform_id * count.value)(), None)
    for platform in platforms:
        devices = (opencl.cl_device_id * 1)()
        if opencl.clGetDeviceIDs(platform, opencl.CL_DEVICE_TYPE_GPU, 1, devices, None) == 0:
            CLDevice.device_ids = devices
            return


class Engine:
    def __init__(self, name: str, context: Context) -> None:
        _use_the_systems_loader()
        from tinygrad.runtime.autogen import opencl

        _prefer_a_gpu()
        DEV.value = "CL"
        self._context, self._device = context, Device["CL"]
        kind = ctypes.c_uint64()
        opencl.clGetDeviceInfo(self._device.cl_dev, opencl.CL_DEVICE_TYPE, 8, ctypes.byref(kind), None)
        self.device, self.version = self._device.device_name, f"tinygrad {version('tinygrad')}"
        self.cpu = bool(kind.value & opencl.CL_DEVICE_TYPE_CPU)

    @contextmanager
    def prepare(self, network: Network) -> Iterator[Prepared]:
        runner = OnnxRunner(self._context.exported(network))
        forward = TinyJit(lambda images: runner({"images": images})["logits"].realize())
        sets = [Tensor(network.images()).realize() for _ in range(timing.NETWORK_SETS)]

        def run(number: int) -> Tensor:
            return forward(sets[number % len(sets)])

        # The first call compiles each kernel just before it runs it. The second records, and later ones replay.
        run(0).numpy()
        run(1).numpy()

        def measure(seconds: float) -> dict[str, float]:
            return {"wall": timing.settled(run, self._device.synchronize, seconds)}

        yield Prepared(lambda: [[run(2).numpy()]], measure)
