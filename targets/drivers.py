"""Fetches and builds the drivers, each on first use. They and their C library live in one folder."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from targets.debian import Apt

FOLDER = Path(os.environ.get("TILEWELD_TARGETS_DIR") or Path(__file__).parents[1] / ".venv" / "targets")
ROOT = FOLDER / "root"
LIBRARIES = ROOT / "usr/lib/x86_64-linux-gnu"
BUILT = FOLDER / "built"
INTEL_OPENCL = FOLDER / "intel-opencl"
OCLOC = FOLDER / "ocloc"

_apt = Apt(FOLDER / "apt")
_TOOLCHAIN = """
dash coreutils g++ meson pkgconf python3-mako python3-yaml python3-packaging bison flex glslang-tools spirv-tools
libdrm-dev libexpat1-dev zlib1g-dev llvm-19-dev libclang-19-dev libclang-cpp19-dev libllvmspirvlib-19-dev libclc-19-dev
libclc-19
"""
_MESON = """
--buildtype=plain -Db_ndebug=true -Dc_args=-O1 -Dcpp_args=-O1 -Dplatforms= -Dgallium-drivers= -Dopengl=false
-Dglx=disabled -Degl=disabled -Dgbm=disabled -Dzstd=disabled -Dvulkan-drivers=broadcom,panfrost -Dtools=drm-shim,intel
"""


def _packaged() -> None:
    _apt.unpack(["mesa-vulkan-drivers", "mesa-drm-shim", "spirv-cross"], ROOT)
    _apt.unpack(["chromium-common"], ROOT, dependencies=False)


def _rusticl() -> None:
    _apt.unpack(["mesa-opencl-icd"], FOLDER / "rusticl")
    # Clang looks for its headers beside its library's folder. libclc is found only at the system's own path.
    (FOLDER / "rusticl/usr/lib/lib").symlink_to("llvm-19/lib")


def _intel_opencl() -> None:
    wheels = ["intel-opencl-rt", "tbb", "intel-cmplr-lib-rt", "tcmlib"]
    options = ["--quiet", "--no-deps", "--ignore-installed", f"--prefix={INTEL_OPENCL}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)


def _ocloc() -> None:
    """Only Debian 12 has it."""
    libraries = "libigdgmm12 libigc1 libigdfcl1 libopencl-clang14 libllvmspirvlib14 libllvm14 libclang-cpp14"
    Apt(FOLDER / "apt-12", ("bookworm",)).unpack(["intel-opencl-icd", *libraries.split()], OCLOC, dependencies=False)


def _in_builder(command: str) -> None:
    """Runs a command among the unpacked compilers. That takes no privileges, in a namespace of its own."""
    builder = shlex.quote(str(FOLDER / "builder"))
    inner = shlex.quote(f"export PATH=/usr/bin:/usr/lib/llvm-19/bin M4=/usr/bin/m4 LC_ALL=C.UTF-8; cd /mesa; {command}")
    mounts = " && ".join(
        f"mkdir -p {builder}/{name} && mount --rbind /{name} {builder}/{name}" for name in ("dev", "proc")
    )
    script = f"{mounts} && mkdir -p {builder}/tmp && PATH=$PATH:/usr/sbin chroot {builder} /bin/dash -c {inner}"
    with (FOLDER / "build.log").open("a") as log:
        if subprocess.run(["unshare", "-rm", "sh", "-c", script], stdout=log, stderr=log).returncode:
            sys.exit(f"Building Mesa failed. See {log.name}")


def _builder() -> None:
    _apt.unpack(_TOOLCHAIN.split(), FOLDER / "builder")
    _apt.source("mesa", FOLDER / "builder/mesa")
    _in_builder(f"CC=gcc CXX=g++ meson setup build {' '.join(_MESON.split())}")


def _build(*libraries: str) -> None:
    provide("builder")
    _in_builder(f"ninja -C build -j{os.environ.get('JOBS') or os.cpu_count()} {' '.join(libraries)}")
    BUILT.mkdir(exist_ok=True)
    for library in libraries:
        shutil.copy(FOLDER / "builder/mesa/build" / library, BUILT)


def _v3dv() -> None:
    """The driver wants a primary node, and the shim has only a render node."""
    provide("builder")
    source = FOLDER / "builder/mesa/src/broadcom/vulkan/v3dv_device.c"
    source.write_text(source.read_text().replace("[DRM_NODE_PRIMARY], &primary_fd", "[DRM_NODE_RENDER], &primary_fd"))
    _build("src/broadcom/drm-shim/libv3d_noop_drm_shim.so", "src/broadcom/vulkan/libvulkan_broadcom.so")


_PARTS: dict[str, Callable[[], None]] = {
    "packaged": _packaged,
    "rusticl": _rusticl,
    "intel-opencl": _intel_opencl,
    "ocloc": _ocloc,
    "builder": _builder,
    "intel-shim": lambda: _build("src/intel/tools/libintel_noop_drm_shim.so"),
    "v3dv": _v3dv,
    "panvk": lambda: _build(
        "src/panfrost/drm-shim/libpanfrost_noop_drm_shim.so", "src/panfrost/vulkan/libvulkan_panfrost.so"
    ),
}


def provide(part: str) -> None:
    stamp = FOLDER / f"{part}.done"
    if not stamp.exists():
        print(f"Preparing {part} in {FOLDER}", file=sys.stderr, flush=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        _PARTS[part]()
        stamp.touch()
