"""Builds `extension.cpp` for this PyTorch, in the background and once, and loads it. The device works without it."""

import contextlib
import hashlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from types import ModuleType

import platformdirs
import torch

log = logging.getLogger("tileweld")

_MODULE = "_tileweld_extension"
_SOURCE, _HEADER = (Path(__file__).with_name(name) for name in ("extension.cpp", "replays.h"))
_BUILDER = Path(__file__).with_name("extension_build.py")
#: A build that began so long ago has failed, or was killed.
_BUILD_SECONDS = 600
_POLL_SECONDS = 0.5


def _library() -> Path:
    """Beside the other extensions that PyTorch builds."""
    folder = os.environ.get("TORCH_EXTENSIONS_DIR") or platformdirs.user_cache_path("torch_extensions", False)
    identity = _SOURCE.read_bytes(), _HEADER.read_bytes(), torch.__version__, torch.__config__.show()
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    return Path(folder, "tileweld", name + sysconfig.get_config_var("EXT_SUFFIX")).absolute()


class Extension:
    def __init__(self) -> None:
        self.library = _library()
        #: What the latest build printed.
        self.log = self.library.with_suffix(".log")
        #: When to look for the library next. None once there is nothing to wait for.
        self._next_look: float | None = None if os.environ.get("TILEWELD_TORCH_EXTENSION") == "0" else 0.0
        self._deadline = time.monotonic() + _BUILD_SECONDS
        self.is_loaded = False
        self._builder: subprocess.Popen[bytes] | None = None

    def start_building(self) -> None:
        """The build outlasts a short program, so that the next one finds it done."""
        if self._next_look is None or self.library.exists():
            return
        if not shutil.which(os.environ.get("CXX", "cl" if os.name == "nt" else "c++").split()[0]):
            return self._give_up("there is no C++ compiler")
        with contextlib.suppress(OSError):
            if time.time() - self.log.stat().st_mtime < _BUILD_SECONDS:
                return  # Another process has begun.
        try:
            self.log.parent.mkdir(parents=True, exist_ok=True)
            with self.log.open("wb") as output:
                command = [sys.executable, "-P", _BUILDER, _MODULE, _SOURCE, self.library]
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                self._builder = subprocess.Popen(command, **streams, start_new_session=True)  # type: ignore[call-overload]
        except OSError as error:
            self._give_up(str(error))

    @property
    def is_awaited(self) -> bool:
        return self._next_look is not None

    def load(self) -> ModuleType | None:
        """Gives the module once, when it has been built. It may be called often."""
        if self._next_look is None or (now := time.monotonic()) < self._next_look:
            return None
        self._next_look = now + _POLL_SECONDS
        is_over = now > self._deadline or (self._builder is not None and self._builder.poll() is not None)
        if not self.library.exists():
            if is_over:
                self._give_up(f"its build failed: see {self.log}")
            return None
        self._next_look = None
        spec = importlib.util.spec_from_file_location(_MODULE, self.library)
        assert spec is not None and spec.loader is not None
        try:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        except ImportError as error:
            self._give_up(str(error))
            return None
        self.is_loaded = True
        return module

    def _give_up(self, why: str) -> None:
        self._next_look = None
        log.info("Each operator on the device passes through Python, with no extension, because %s", why)
