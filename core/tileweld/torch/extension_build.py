"""A script that compiles one of PyTorch's extensions: python extension_build.py MODULE SOURCE LIBRARY"""

import os
import sys
import tempfile
from pathlib import Path


def build(module: str, source: str, library: Path) -> None:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    import setuptools
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    flags = [] if os.name == "nt" else ["-O2", "-g0", "-fvisibility=hidden"]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        os.chdir(folder)  # setuptools would read the user's project.
        setuptools.setup(
            ext_modules=[CppExtension(module, [source], extra_compile_args=flags)],
            cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
            script_args=["build_ext", "--build-lib", folder, "--build-temp", folder],
        )
        os.chdir(library.parent)
        next(Path(folder).glob(f"{module}.*")).replace(library)


if __name__ == "__main__":
    build(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
