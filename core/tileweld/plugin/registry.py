"""Finds the installed plugins. A faulty one is reported and left out, and the rest work."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy

from tileweld.errors import TileweldError
from tileweld.plugin import hooks
from tileweld.plugin.backend import Backend
from tileweld.plugin.hooks import INTERFACE_VERSION, Rewrite

log = logging.getLogger("tileweld")

Converters = Mapping[tuple[str, str], Callable[..., Any]]


@dataclass(frozen=True)
class PluginProblem:
    plugin: str
    message: str

    def __str__(self) -> str:
        return f"Plugin {self.plugin!r} {self.message}"


class Registry:
    """What a set of plugins offers. Of two that claim a name, the one added first keeps it."""

    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.converters: dict[tuple[str, str], Callable[..., Any]] = {}
        self.problems: list[PluginProblem] = []
        #: The modules that gave rewrites, whose source is part of the program cache's key.
        self.rewriters: list[object] = []
        self._rewrites: list[tuple[str, Rewrite]] = []
        self._owners: dict[str | tuple[str, str], str] = {}

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        """In the order of their plugins' names."""
        return tuple(rewrite for _, rewrite in sorted(self._rewrites, key=lambda entry: entry[0]))

    def backend(self, name: str) -> Backend:
        if name not in self.backends:
            choices = ", ".join(["auto", *self.backends])
            faults = "".join(f". {problem}" for problem in self.problems)
            raise TileweldError(f"There is no backend {name!r}. Choose from {choices}, or install its plugin{faults}")
        return self.backends[name]

    def load(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        """Adds the built-in plugins, then the others by name."""
        for entry in sorted(entry_points, key=lambda entry: (not _is_built_in(entry), entry.name, entry.value)):
            try:
                module = entry.load()
            except (Exception, SystemExit) as error:
                self._report(entry.name, f"failed to import ({_describe(error)}). Repair or uninstall it")
            else:
                self.add(entry.name, module)

    def add(self, name: str, module: object) -> None:
        version = getattr(module, "TILEWELD_INTERFACE", None)
        if type(version) is not int or version < 1:
            self._report(name, f"states no interface version. Add TILEWELD_INTERFACE = {INTERFACE_VERSION} to it")
            return
        if version > INTERFACE_VERSION:
            self._report(name, f"needs interface {version}, and Tileweld offers {INTERFACE_VERSION}. Upgrade Tileweld")
            return
        try:
            backends, rewrites, converters = _offers(module)
        except (Exception, SystemExit) as error:
            self._report(name, f"failed to register ({_describe(error)}). Repair or uninstall it")
            return
        for backend in backends:
            if self._claim(name, backend.name, f"the backend name {backend.name!r}"):
                self.backends[backend.name] = backend
        for key, converter in converters.items():
            if self._claim(name, key, f"the ONNX operator {key[1]!r} of domain {key[0]!r}"):
                self.converters[key] = converter
        if rewrites:
            self.rewriters.append(module)
            self._rewrites += [(name, rewrite) for rewrite in rewrites]

    def _claim(self, plugin: str, key: str | tuple[str, str], what: str) -> bool:
        if key == "auto" or key in self._owners:
            owner = "Tileweld" if key == "auto" else f"plugin {self._owners[key]!r}"
            self._report(plugin, f"takes {what}, which {owner} already uses. Rename it, or uninstall the plugin")
            return False
        self._owners[key] = plugin
        return True

    def _report(self, plugin: str, message: str) -> None:
        self.problems.append(PluginProblem(plugin, message))
        log.warning("%s", self.problems[-1])


def _offers(module: object) -> tuple[list[Backend], list[Rewrite], Converters]:
    # A manager for each plugin, so that one plugin's exception can't end the call to the others.
    manager = pluggy.PluginManager("tileweld")
    manager.add_hookspecs(hooks)
    manager.register(module)
    manager.check_pending()

    def items(hook: pluggy.HookCaller) -> Iterator[Any]:
        return (item for result in hook() for item in result)

    backends, rewrites = list(items(manager.hook.tileweld_backends)), list(items(manager.hook.tileweld_rewrites))
    converters = {key: value for result in manager.hook.tileweld_onnx_converters() for key, value in result.items()}
    for backend in backends:
        if not isinstance(backend, Backend) or not isinstance(getattr(backend, "name", None), str):
            raise TypeError(f"{backend!r} is not an instance of Backend with a name")
    for function in (*rewrites, *converters.values()):
        if not callable(function):
            raise TypeError(f"{function!r} is not a function")
    for key in converters:
        if not (isinstance(key, tuple) and len(key) == 2):
            raise TypeError(f"the converter's key {key!r} is not (domain, operator type)")
    return backends, rewrites, converters


def _is_built_in(entry: metadata.EntryPoint) -> bool:
    return entry.dist is not None and entry.dist.name == "tileweld"


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


_installed: Registry | None = None
_lock = threading.RLock()


def installed() -> Registry:
    """Imports the installed plugins, once. That loads no driver."""
    global _installed
    with _lock:
        if _installed is None:
            registry = Registry()
            registry.load(metadata.entry_points(group="tileweld"))
            _installed = registry
        return _installed
