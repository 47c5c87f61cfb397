"""Lists devices, and picks the one that the arguments and the environment ask for."""

from __future__ import annotations

import contextlib
import logging
import numbers
import os
import threading
from typing import TYPE_CHECKING
from weakref import WeakSet

from tileweld.errors import BackendUnavailable, TileweldError
from tileweld.runtime.device import Device

if TYPE_CHECKING:
    from tileweld.plugin.backend import Backend
    from tileweld.plugin.registry import Registry

log = logging.getLogger("tileweld")

_lock = threading.RLock()
_found: dict[int, tuple[Backend, tuple[Device, ...] | BackendUnavailable]] = {}
_announced: set[tuple[str, int]] = set()
_warming: WeakSet[threading.Thread] = WeakSet()


def registry() -> Registry:
    from tileweld.plugin.registry import installed

    return installed()


def probe(backend: Backend) -> tuple[Device, ...] | BackendUnavailable:
    """Loads a backend's driver, once, and gives its devices or the reason why it has none."""
    with _lock:
        if id(backend) not in _found:
            found: tuple[Device, ...] | BackendUnavailable
            try:
                found = tuple(Device(backend, index, info) for index, info in enumerate(backend.devices()))
                found = found or BackendUnavailable("It found no device", "Install a driver for it")
            except BackendUnavailable as error:
                found = error
            except Exception as error:
                reason = f"Listing its devices failed ({type(error).__name__}: {error})"
                found = BackendUnavailable(reason, "Repair its driver or its plugin")
            _found[id(backend)] = backend, found
        return _found[id(backend)][1]


def devices(backend: str | None = None) -> list[Device]:
    """Lists the devices of every available backend, or of the one named, which must be available."""
    if backend is None or backend == "auto":
        lists = map(probe, registry().backends.values())
        return [device for found in lists if isinstance(found, tuple) for device in found]
    if not isinstance(backend, str):
        raise TileweldError(f"backend must be a name, such as 'opencl', not {type(backend).__name__}")
    found = probe(registry().backend(backend))
    if isinstance(found, BackendUnavailable):
        raise BackendUnavailable(f"Backend {backend!r} is unavailable: {found.reason}", found.remedy) from found
    return list(found)


def select(backend: str | None = None, device: Device | int | str | None = None) -> Device:
    """Picks a device. An index counts within `devices(backend)`; a name may be any part of a device's."""
    if isinstance(device, Device):
        if backend not in (None, "auto", device.backend):
            raise TileweldError(f"The device {device} doesn't belong to backend {backend!r}. Leave backend= out")
        return device
    if backend is None:
        backend = os.environ.get("TILEWELD_BACKEND", "").strip() or "auto"
    source = "device"
    if device is None:
        device, source = os.environ.get("TILEWELD_DEVICE", "").strip() or None, "TILEWELD_DEVICE"
    if device is None or device == "auto":
        chosen = _automatic() if backend == "auto" else max(devices(backend), key=_rank)
    else:
        chosen = _match(devices(backend) or [_automatic()], device, source)
    _announce(chosen, backend == "auto")
    return chosen


def warm_up(backend: str | None = None, device: Device | int | str | None = None) -> None:
    """Starts to load and open a device's driver, which takes a GPU some tenths of a second, and returns at once."""

    def start() -> None:
        with contextlib.suppress(Exception):  # The first real use meets the same fault, and raises it.
            select(backend, device)._session().open()

    thread = threading.Thread(target=start, name="tileweld")
    thread.start()
    _warming.add(thread)


def _finish_warming() -> None:
    """A child that is forked halfway would inherit held locks."""
    for thread in list(_warming):
        if thread is not threading.current_thread():
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_warming)


def _rank(device: Device) -> tuple[int, ...]:
    """A CPU's speed comes from its vector lanes, and a GPU's products are far faster through a driver with squads."""
    stated, gpu = device.capabilities, not device.software
    power = bool(stated.squad_memory) if gpu else stated.vector_width
    return gpu, gpu and not device._info.integrated, power, device._backend.priority, stated.compute_units


def _unbeatable(device: Device) -> bool:
    """Another backend may see a discrete GPU that this one doesn't, or reach the same matrix units through squads."""
    stated = device.capabilities
    return not (device.software or device._info.integrated or (stated.fragments and not stated.squad_memory))


def _automatic() -> Device:
    candidates: list[Device] = []
    faults = []
    for backend in sorted(registry().backends.values(), key=lambda backend: -backend.priority):
        found = probe(backend)
        if isinstance(found, BackendUnavailable):
            faults.append(f"{backend.name}: {found.reason}")
            continue
        candidates += found
        if _unbeatable(max(candidates, key=_rank)):
            break  # The drivers of later backends stay unloaded.
    if not candidates:
        raise BackendUnavailable(
            f"No backend has a device ({'; '.join(faults) or 'none is installed'})",
            "Run `tileweld doctor` for the fixes, or `pip install 'tileweld[cpu]'` to run on the CPU",
        )
    return max(candidates, key=_rank)


def _match(candidates: list[Device], wanted: int | str, source: str) -> Device:
    if isinstance(wanted, bool) or not isinstance(wanted, numbers.Integral | str):
        raise TileweldError(f"device must be an index, part of a name or a Device, not {type(wanted).__name__}")
    text = str(wanted).strip().casefold()
    if text.isdecimal() and int(text) < len(candidates):
        return candidates[int(text)]
    # "4090" is part of a name, but "2" is an index that is out of range.
    if isinstance(wanted, str) and not (text.lstrip("-").isdecimal() and len(text) < 3):
        matches = [device for device in candidates if text in device.name.casefold()]
        if matches:
            return max(matches, key=_rank)
    choices = "; ".join(f"{index}: {device}" for index, device in enumerate(candidates))
    raise TileweldError(f"No device matches {source}={wanted!r}. Give an index or part of a name from: {choices}")


def _announce(device: Device, automatic: bool) -> None:
    key = device.backend, device.index
    if key in _announced:
        return
    _announced.add(key)
    how = "Tileweld chose" if automatic else "Tileweld runs on"
    if device.software:
        log.warning("%s %s, a software device: kernels run on the CPU", how, device, extra={"device": device})
    else:
        log.info("%s %s", how, device, extra={"device": device})
