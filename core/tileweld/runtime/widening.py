"""Mends a run that left float16's range: has the compiler store those tensors wider, and runs again."""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tileweld.blueprint.ir import Blueprint
from tileweld.errors import InputError
from tileweld.executable import Executable, Watch
from tileweld.graph.tensor import Array
from tileweld.runtime.device import Device
from tileweld.runtime.launcher import Arguments, Launcher
from tileweld.runtime.loading import Loaded
from tileweld.runtime.ranges import Faults, describe, faults_in
from tileweld.runtime.report import Kernel

log = logging.getLogger("tileweld")


class Recompiler(Protocol):
    """What a Program keeps of the compiler."""

    #: How often it has learnt of new faults.
    revision: int

    @property
    def blueprints(self) -> Sequence[Callable[[], Blueprint]]:
        """One for each dispatch of its latest Executable."""

    def learn(self, faults: Faults) -> bool:
        """False if it knew of them all, as when another thread met them first."""

    def compile_again(self, old: Executable) -> Executable:
        """The new one takes the same weights."""


class Widening:
    """Holds the launcher of a Program's latest Executable."""

    def __init__(self, device: Device, loaded: Loaded, compilation: Recompiler) -> None:
        self._device, self.compilation, self._revision = device, compilation, compilation.revision
        # Other threads build the kernels and need the session's lock, so compiling has a lock of its own.
        self._lock = threading.Lock()
        self._adopt(loaded)

    def _adopt(self, loaded: Loaded) -> None:
        judge = functools.partial(_raise_if_out_of_range, loaded.executable.watches, self.compilation)
        self.launcher, self.memory = Launcher(self._device, loaded, judge), loaded.memory
        self.kernels = []
        for each, blueprint in zip(loaded.executable.dispatches, self.compilation.blueprints, strict=True):
            source = functools.partial(self._device._backend.source, each.code.text)
            self.kernels.append(Kernel(each.name, each.ops, each.from_cache, each.schedule, source, blueprint))

    @property
    def is_settled(self) -> bool:
        """Whether its kernels are those that later runs will launch."""
        return self.launcher.proven and self.compilation.revision == self._revision

    def run(self, arguments: Arguments, to_host: bool) -> dict[str, Any]:
        mended: dict[Watch, float] = {}
        while True:
            if self.compilation.revision != self._revision:
                self._compile_again()
            outputs, faults = self.launcher.to_host(arguments) if to_host else self.launcher.on_device(arguments)
            if not faults:
                break
            del outputs
            if self.compilation.learn(faults):
                mended.update(faults)
        if mended:
            log.warning("%s. The run was repeated with that in float32, as later ones will be", describe(mended))
        return outputs

    def _compile_again(self) -> None:
        with self._lock:
            if (revision := self.compilation.revision) != self._revision:
                old = self.launcher.open().loaded
                new = Loaded(old.session, self.compilation.compile_again(old.executable), old.weights)
                with old.session.lock:
                    self.launcher.open()  # It may have been closed meanwhile.
                    self._adopt(new)
                self._revision = revision


def _raise_if_out_of_range(watches: Sequence[Watch], compilation: Recompiler, report: Array) -> None:
    if faults := faults_in(report, watches):
        compilation.learn(faults)
        raise InputError(
            f"{describe(faults)}, in a run that left its results on the device. "
            "Run it again: from now on, that stays in float32"
        )
