"""Finds the launcher for a run. If that run leaves float16's range, has those tensors stored wider, and runs again."""

import functools
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tileweld.blueprint.ir import Blueprint
from tileweld.errors import InputError, LimitError, TileweldError
from tileweld.executable import Bucket, Executable, Watch
from tileweld.graph.tensor import Array
from tileweld.runtime.device import Device
from tileweld.runtime.launcher import Arguments, Launcher
from tileweld.runtime.loading import Loaded
from tileweld.runtime.ranges import Faults, describe, faults_in
from tileweld.runtime.report import Kernel, Profile
from tileweld.runtime.session import Built

log = logging.getLogger("tileweld")

#: By a dispatch's number: its kernel for exact lengths, and that one's schedule.
Specialized = Mapping[int, tuple[Built, Any]]

#: A bucket holds recordings, and a specialized shape holds kernels. Neither has buffers of its own.
_MAX_BUCKETS, _MAX_SPECIALIZED = 64, 8


class Recompiler(Protocol):
    """What a Program keeps of the compiler."""

    @property
    def revision(self) -> int:
        """How often it has learnt of new faults."""

    @property
    def blueprints(self) -> Sequence[Callable[[], Blueprint]]:
        """One for each dispatch of its latest Executable."""

    def learn(self, faults: Faults) -> bool:
        """False if it knew of them all, as when another thread met them first."""

    def compile_again(self, old: Executable) -> Executable:
        """The new one takes the same weights."""


class Widening:
    """Holds the launcher of a Program's latest Executable. A general variant has one for each of its latest buckets."""

    #: The one that ran last.
    launcher: Launcher

    def __init__(self, device: Device, loaded: Loaded, compilation: Recompiler) -> None:
        self._device, self._session = device, loaded.session
        self.compilation, self.revision = compilation, compilation.revision
        # Other threads build the kernels and need the session's lock, so compiling has a lock of its own.
        self._lock = threading.Lock()
        with self._session.lock:
            self._session.open()
            self._adopt(loaded)
            self._session.programs.add(self)

    def _adopt(self, loaded: Loaded) -> None:
        self._loaded: Loaded | None = loaded
        self.executable, self._blueprints = loaded.executable, self.compilation.blueprints
        self._launchers: OrderedDict[Bucket, Launcher] = OrderedDict()
        #: For exact lengths: the kernels that take the place of the general ones, by dispatch.
        self.specialized: OrderedDict[Bucket, Specialized] = OrderedDict()
        self._latest: Bucket | None = None
        if loaded.executable.general is None:
            self.launcher = self._launcher(loaded)

    def _launcher(self, loaded: Loaded) -> Launcher:
        self.memory = loaded.memory
        judge = functools.partial(_raise_if_out_of_range, loaded.executable.watches, self.compilation)
        return Launcher(self._device, loaded, judge)

    def launcher_for(self, bucket: Bucket) -> Launcher:
        with self._session.lock:
            loaded = self.open()
            if (launcher := self._launchers.get(bucket)) is None:
                sized, memory = loaded.at(bucket, self.specialized.get(bucket, {})), self._device.memory
                if memory and sized.memory.total > memory:
                    raise LimitError(f"These lengths need {sized.memory.total:,} bytes, and the device has {memory:,}")
                launcher = self._launchers[bucket] = self._launcher(sized)
                if len(self._launchers) > _MAX_BUCKETS:
                    self._launchers.popitem(last=False)
            self._launchers.move_to_end(bucket)
            self.launcher, self._latest = launcher, bucket
            return launcher

    def specialize(self, bucket: Bucket, revision: int, kernels: Specialized) -> None:
        with self._session.lock:
            if revision == self.revision and self._loaded is not None:
                self.specialized[bucket] = kernels
                self._launchers.pop(bucket, None)
                if len(self.specialized) > _MAX_SPECIALIZED:
                    self._launchers.pop(self.specialized.popitem(last=False)[0], None)

    @property
    def kernels(self) -> list[Kernel]:
        """Those of the latest run."""
        numbers = self.executable.launched(self._latest) if self._latest else range(len(self._blueprints))
        kernels = []
        for each, number in zip(self.launcher.executable.dispatches, numbers, strict=True):
            source = functools.partial(self._device._backend.source, each.code.text)
            kernels.append(
                Kernel(each.name, each.ops, each.from_cache, each.schedule, source, self._blueprints[number])
            )
        return kernels

    def run(self, arguments: Arguments, to_host: bool, bucket: Bucket | None = None) -> dict[str, Any]:
        mended: dict[Watch, float] = {}
        while True:
            if self.compilation.revision != self.revision:
                self._compile_again()
            launcher = self.launcher if bucket is None else self.launcher_for(bucket)
            outputs, faults = launcher.to_host(arguments) if to_host else launcher.on_device(arguments)
            if not faults:
                break
            del outputs
            if self.compilation.learn(faults):
                mended.update(faults)
        if mended:
            log.warning("%s. The run was repeated with that in float32, as later ones will be", describe(mended))
        return outputs

    def profile(self, arguments: Arguments, repeats: int, bucket: Bucket | None = None) -> Profile:
        """It first makes sure that the kernels are those that later runs will launch."""
        if not isinstance(repeats, int | np.integer) or repeats < 1:
            raise TileweldError(f"repeats must be a whole number of at least 1, not {repeats!r}")
        if not self.launcher.proven or self.compilation.revision != self.revision:
            self.run(arguments, False, bucket)
        return (self.launcher if bucket is None else self.launcher_for(bucket)).profile(arguments, repeats)

    def _compile_again(self) -> None:
        with self._lock:
            if (revision := self.compilation.revision) != self.revision:
                old = self.open()
                new = Loaded(old.session, self.compilation.compile_again(old.executable), old.weights)
                with old.session.lock:
                    self.open()  # It may have been closed meanwhile.
                    self._adopt(new)
                    self.revision = revision

    @property
    def is_closed(self) -> bool:
        return self._loaded is None

    def open(self) -> Loaded:
        if self._loaded is None or self._session.ended:
            raise TileweldError(self._session.ended or "This Program was closed. Compile it again")
        return self._loaded

    def close(self) -> None:
        with self._session.lock:
            for launcher in (*self._launchers.values(), *filter(None, [vars(self).get("launcher")])):
                launcher.close()
            self._loaded = None
            self._launchers.clear()
            self.specialized.clear()

    def drop_recordings(self) -> None:
        """Each launcher is the session's tenant too."""


def _raise_if_out_of_range(watches: Sequence[Watch], compilation: Recompiler, report: Array) -> None:
    if faults := faults_in(report, watches):
        compilation.learn(faults)
        raise InputError(
            f"{describe(faults)}, in a run that left its results on the device. "
            "Run it again: from now on, that stays in float32"
        )
