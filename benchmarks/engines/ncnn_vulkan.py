"""ncnn on Vulkan, converted by pnnx, from host array to host array. Its default options give float16."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ncnn
import numpy as np
import pnnx
import torch

from benchmarks import networks, timing
from benchmarks.context import Context, Unavailable
from benchmarks.engines import Prepared
from benchmarks.workloads import Network

#: GpuInfo.type() of a driver that runs on the CPU.
_CPU = 3


def _succeed(status: int, what: str) -> None:
    if status:
        raise RuntimeError(f"ncnn's {what} returned {status}")


class Engine:
    def __init__(self, name: str, context: Context) -> None:
        if not ncnn.get_gpu_count():
            raise Unavailable("ncnn found no Vulkan device")
        info = ncnn.get_gpu_info(ncnn.get_default_gpu_index())
        self.device, self.version, self.cpu = info.device_name(), f"ncnn {ncnn.__version__}", info.type() == _CPU
        torch.set_num_threads(2)

    @contextmanager
    def prepare(self, network: Network) -> Iterator[Prepared]:
        images, half = network.images(), network.dtype == "float16"
        with ncnn.Net() as net:
            net.opt.use_vulkan_compute = True
            if not half:
                net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
            with tempfile.TemporaryDirectory() as folder:
                model, stem = networks.create(network), Path(folder, "model")
                pnnx.export(model, f"{stem}.pt", (torch.from_numpy(images),), check_trace=False, fp16=half)
                _succeed(net.load_param(f"{stem}.ncnn.param"), "load_param")
                _succeed(net.load_model(f"{stem}.ncnn.bin"), "load_model")
            if not net.opt.use_vulkan_compute:
                raise Unavailable("ncnn fell back to the CPU")

            def run(_: int = 0) -> np.ndarray:
                with net.create_extractor() as extractor:
                    _succeed(extractor.input("in0", ncnn.Mat(images[0])), "input")
                    status, logits = extractor.extract("out0")
                    _succeed(status, "extract")
                    return np.array(logits)[np.newaxis]

            yield Prepared(lambda: [[run()]], lambda seconds: timing.from_host(run, seconds))
