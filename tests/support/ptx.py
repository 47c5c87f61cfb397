"""NVIDIA's OpenCL with no GPU: Clang stands in for the driver's front end, and its assembler is the real one."""

import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pyopencl as cl

from tileweld_opencl.devices import describe


def device_info(generation):
    return describe(
        SimpleNamespace(
            name="NVIDIA GPU",
            version="OpenCL 3.0 CUDA",
            host_unified_memory=False,
            driver_version="580",
            platform=SimpleNamespace(name="NVIDIA CUDA"),
            type=cl.device_type.GPU,
            extensions="cl_nv_device_attribute_query",
            compute_capability_major_nv=generation[0],
            compute_capability_minor_nv=generation[1],
            max_compute_units=132,
            max_work_group_size=1024,
            max_work_item_sizes=[1024] * 3,
            local_mem_size=48 << 10,
            max_parameter_size=4352,
            address_bits=64,
            max_mem_alloc_size=20 << 30,
            global_mem_size=80 << 30,
        )
    )


def _run(*command, given):
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done


def compile_source(source, generation):
    """To PTX, with the head, the workgroup sizes and the tail that the driver writes."""
    clang = max(Path("/usr/bin").glob("clang-[0-9]*"))
    options = ["-x", "cl", "-cl-std=CL1.2", "-Dasm=__asm__", "-target", "nvptx64-nvidia-nvcl", "-march=sm_60", "-O3"]
    options += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", "/usr/lib/clc/nvptx64--nvidiacl.bc"]
    ptx = _run(clang, *options, "-S", "-o", "-", "-", given=source.encode()).stdout.decode()
    ptx = re.sub(r"(?m)^\.version .*\n\.target .*", ".version 9.0\n.target sm_{}{}".format(*generation), ptx)
    for workgroup, name in re.findall(r"reqd_work_group_size\((.*?)\).*\nvoid (\w+)", source):
        ptx = re.sub(rf"(\.entry {name}\([^)]*\))[^{{]*", rf"\1\n.reqntid {workgroup}\n", ptx)
    return f"{ptx}\n.metadata_section {{\n}}\n\0".encode()


def assemble(ptx, folder):
    """Gives what ptxas says. The machine code is `folder` / "kernel.cubin"."""
    ptxas = distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/ptxas")
    (path := folder / "kernel.ptx").write_bytes(ptx)
    target = re.search(rb"\.target (\w+)", ptx)[1].decode()
    return _run(ptxas, "-v", f"-arch={target}", path, "-o", path.with_suffix(".cubin"), given=b"").stderr.decode()
