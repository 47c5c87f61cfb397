"""Takes a group and a schedule to a kernel on the device, doing as little as the caches allow."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from tileweld import kernels
from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.dataflow import iterations
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.verify import verify
from tileweld.compiler.builds import SharedBuilds, can_share
from tileweld.compiler.cache import Entry, KernelCache
from tileweld.compiler.fingerprint import digest, toolchain
from tileweld.compiler.pool import cores
from tileweld.errors import DeviceError, TileweldError
from tileweld.executable import Code
from tileweld.fusion import Group
from tileweld.graph.sizes import is_fixed
from tileweld.runtime.device import Device
from tileweld.runtime.selection import registry
from tileweld.runtime.session import Built


def blueprint_of(group: Group, schedule: kernels.Schedule, capabilities: Capabilities) -> Blueprint:
    """Writes the blueprint that a backend is given."""
    blueprint = kernels.write(group.body, schedule, capabilities, group.name)
    for rewrite in registry().rewrites:
        try:
            blueprint = rewrite(blueprint, capabilities)
            verify(blueprint, None)
        except Exception as error:
            author = f"{getattr(rewrite, '__module__', '')}.{getattr(rewrite, '__qualname__', rewrite)}"
            raise TileweldError(
                f"The rewrite {author} failed on kernel {group.name} ({type(error).__name__}: {error}). "
                "Repair or uninstall its plugin"
            ) from error
    blueprint = legalize(blueprint, capabilities)
    verify(blueprint, capabilities)
    return blueprint


def device_blueprint(group: Group, schedule: kernels.Schedule, device: Device) -> Blueprint:
    return blueprint_of(group, schedule, device.capabilities)


class KernelCompiler:
    """Lowers on the calling thread, since that is Python, while other threads wait on the driver and the disk."""

    def __init__(self, device: Device, cache: bool) -> None:
        self.device = device
        self.session = device._session()
        self.cache = KernelCache() if cache else None
        self.workers = min(cores(), 16)
        self._toolchain = toolchain(device)
        # A GPU's driver may compile all the sources that are waiting at once, and each waits on a thread.
        threads = self.workers * (4 if device.capabilities.kind == "gpu" else 1)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="tileweld")
        self._builds = SharedBuilds(device)

    def __enter__(self) -> KernelCompiler:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A driver's compiler can't be interrupted, so Ctrl-C doesn't wait for it.
        self._pool.shutdown(wait=kind is None or issubclass(kind, Exception), cancel_futures=True)
        self._builds.close()

    def submit(self, work: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._pool.submit(work, *args)

    def lowered(self, group: Group, schedule: kernels.Schedule) -> Code | None:
        """None if the program cache has it."""
        key = self.key(group.body.text, schedule.to_json())
        if self.cache and self.cache.path(key).exists():
            return None
        return self._lower(key, device_blueprint(group, schedule, self.device))

    def build(self, group: Group, schedule: kernels.Schedule, code: Code | None = None) -> Future[tuple[Built, bool]]:
        """Starts on a kernel, whose code may be at hand. The future also tells whether the program cache had it."""
        if code is not None:
            return self.submit(self._compile, code, group.name)
        lowered = partial(device_blueprint, group, schedule, self.device)
        return self.kernel(group.name, lowered, group.body.text, schedule.to_json())

    def key(self, *identity: Any) -> str:
        return digest(self._toolchain, *identity)

    def kernel(self, name: str, write: Callable[[], Blueprint], *identity: Any) -> Future[tuple[Built, bool]]:
        """As `build`, for any blueprint that the `identity` decides."""
        key = self.key(*identity)
        entry = self.cache.load(key) if self.cache else None
        if (live := self.session.kernels.get(key)) is not None:
            return self.submit(self._adopt, live, entry is not None)
        if entry is not None:
            return self.submit(self._restore, entry, name, write)
        return self.submit(self._compile, self._lower(key, write()), name)

    def _lower(self, key: str, blueprint: Blueprint) -> Code:
        code = Code(key, blueprint.signature, self.device._backend.lower(blueprint, self.device._info))
        if not self.device.capabilities.live_sizes:
            return code
        return replace(code, groups=blueprint.live_groups, passes=1 if is_fixed(n := iterations(blueprint.body)) else n)

    def _restore(self, entry: Entry, name: str, write: Callable[[], Blueprint]) -> tuple[Built, bool]:
        try:
            code = Code(entry.key, entry.signature, entry.code, entry.groups, entry.passes)
            return self.session.kernel(code, entry.binary), True
        except DeviceError:
            return self._compile(self._lower(entry.key, write()), name)

    def _compile(self, code: Code, name: str) -> tuple[Built, bool]:
        self.session.open()
        try:
            built = self._builds.build(code) if can_share(self.device) else self.session.kernel(code)
        except DeviceError as error:
            raise DeviceError(f"{self.device} couldn't build kernel {name}: {error}") from error
        return self._adopt(built, False)

    def _adopt(self, built: Built, cached: bool) -> tuple[Built, bool]:
        if self.cache and not cached:
            with self.session.building():
                binary = self.session.open().binary(built.handle)
            code = built.code
            self.cache.save(Entry(code.key, code.signature, code.text, binary, code.groups, code.passes))
        return built, cached
