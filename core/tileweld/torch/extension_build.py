"""A script that compiles one of PyTorch's extensions: python extension_build.py MODULE SOURCE LIBRARY"""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from pathlib import Path

import filelock

#: After a failure, no process tries again for so long.
_REST_SECONDS = 24 * 3600


def _checksum(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


def is_built(library: Path) -> bool:
    """Loading one that was cut short would kill the process."""
    with contextlib.suppress(OSError):
        return library.with_suffix(".sha256").read_bytes() == _checksum(library).encode()
    return False


def failure_of(library: Path) -> Path:
    return library.with_suffix(".failed.log")


def has_failed(library: Path) -> bool:
    with contextlib.suppress(OSError):
        return time.time() - failure_of(library).stat().st_mtime < _REST_SECONDS
    return False


def _compile(module: str, source: str, library: Path) -> None:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    import setuptools
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    flags = [] if os.name == "nt" else ["-O2", "-g0", "-fvisibility=hidden"]
    # setuptools would read any project in the working folder.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder, contextlib.chdir(folder):
        setuptools.setup(
            ext_modules=[CppExtension(module, [source], extra_compile_args=flags)],
            cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
            script_args=["build_ext", "--build-lib", folder, "--build-temp", folder],
        )
        next(Path(folder).glob(f"{module}.*")).replace(library)
    library.with_suffix(".sha256").write_text(_checksum(library))


def main(module: str, source: str, library: Path) -> None:
    """Of the processes that want it at once, one builds and the others wait."""
    with filelock.FileLock(library.with_suffix(".lock")):
        if is_built(library) or has_failed(library):
            return
        log = library.with_suffix(".log")
        with log.open("wb") as output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
        try:
            _compile(module, source, library)
        except (Exception, SystemExit) as error:
            failure_of(library).write_bytes(log.read_bytes() + repr(error).encode())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
