"""Has `extension.cpp` built for this PyTorch, in the background and once, and loads it. The device works without it."""

import hashlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import platformdirs
import torch

from tileweld.torch import extension_build
from tileweld.torch.extension_build import failure_of, has_failed, is_built

log = logging.getLogger("tileweld")

_MODULE = "_tileweld_extension"
_SOURCE = Path(__file__).with_name("extension.cpp")
_COMPILER = os.environ.get("CXX") or ("cl" if os.name == "nt" else "c++")


def _library() -> Path:
    """Beside the other extensions that PyTorch builds."""
    folder = os.environ.get("TORCH_EXTENSIONS_DIR") or platformdirs.user_cache_path("torch_extensions", False)
    sources = [path.read_bytes() for path in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h")))]
    identity = sources, _COMPILER, torch.__version__, torch.__config__.show()
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    return Path(folder, "tileweld", name + sysconfig.get_config_var("EXT_SUFFIX")).absolute()


class Extension:
    def __init__(self) -> None:
        self.is_awaited = os.environ.get("TILEWELD_TORCH_EXTENSION") != "0"
        self.is_loaded = False
        self._library = _library()
        self._builder: subprocess.Popen[bytes] | None = None

    def start_building(self) -> None:
        """The build outlasts a short program, so that the next one finds it done."""
        if not self.is_awaited or is_built(self._library) or has_failed(self._library):
            return
        if not shutil.which(_COMPILER.split()[0]) or not Path(sysconfig.get_path("include"), "Python.h").exists():
            return self._give_up("the machine lacks a C++ compiler, or Python's headers")
        command = [sys.executable, "-P", extension_build.__file__, _MODULE, str(_SOURCE), str(self._library)]
        nothing = subprocess.DEVNULL
        try:
            self._library.parent.mkdir(parents=True, exist_ok=True)
            self._builder = subprocess.Popen(
                command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True
            )
        except OSError as error:
            self._give_up(str(error))

    def load(self) -> ModuleType | None:
        """Gives the module once, when it has been built. It may be called often."""
        if not self.is_awaited or (self._builder and self._builder.poll() is None):
            return None
        try:
            module = self._imported()
        except ImportError as error:
            self._give_up(str(error))
            return None
        self.is_awaited, self.is_loaded = False, True
        return module

    def _imported(self) -> ModuleType:
        if has_failed(self._library) and not is_built(self._library):
            raise ImportError(f"its build failed. Read {failure_of(self._library)}, and delete that to try again")
        if not is_built(self._library):
            raise ImportError(f"it couldn't be built in {self._library.parent}")
        spec = importlib.util.spec_from_file_location(_MODULE, self._library)
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    def _give_up(self, why: str) -> None:
        self.is_awaited = False
        log.info("The device runs without its extension, because %s", why)
