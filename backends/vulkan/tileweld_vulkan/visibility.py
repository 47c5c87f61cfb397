"""Honours the variables by which a scheduler gives a process its GPUs. No Vulkan driver reads them."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from tileweld.plugin import BackendUnavailable
from tileweld_vulkan.vendors import AMD, INTEL, NVIDIA

_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Gpu(Protocol):
    vendor: int
    uuid: bytes
    #: Its address, as in 0000:3b:00.0, or nothing where the driver doesn't say.
    pci: str
    integrated: bool
    compute_units: int


G = TypeVar("G", bound=Gpu)


def visible(adapters: Sequence[G], environ: Mapping[str, str]) -> list[G]:
    """A variable picks among its own vendor's GPUs, and orders them. Other devices stay."""
    hip = "HIP_VISIBLE_DEVICES"
    if hip not in environ and all(adapter.vendor != NVIDIA for adapter in adapters):
        hip = "CUDA_VISIBLE_DEVICES"  # HIP takes either name.
    variables = {
        NVIDIA: ["CUDA_VISIBLE_DEVICES"],
        AMD: ["ROCR_VISIBLE_DEVICES", hip],
        INTEL: ["ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"],
    }
    found, applied = list(adapters), []
    for vendor, names in variables.items():
        names = [name for name in names if name in environ]
        own = [adapter for adapter in found if adapter.vendor == vendor]
        if not names or not own:
            continue
        settings = {name: entries for name in names if (entries := _entries(name, environ[name])) is not None}
        applied += [f"{name}={environ[name]!r}" for name in settings]
        gpus = _picked(_numbered(own, environ), settings.values())
        at = found.index(own[0])
        found[at:] = [each for gpu in gpus for each in gpu] + [each for each in found[at:] if each.vendor != vendor]
    if not found:
        raise BackendUnavailable(f"Every Vulkan device is hidden by {' and '.join(applied)}", "Unset or correct that")
    return found


def _picked(gpus: list[list[G]], settings: Collection[list[str]]) -> list[list[G]]:
    """A second variable counts among those that the first leaves.

    HIP numbers an integrated GPU first on some machines, and last on others. A discrete one stays if either picks it.
    """
    integrated_first = sorted(gpus, key=lambda gpu: not (gpu[0].integrated and gpu[0].vendor == AMD))
    usual, other = (functools.reduce(_chosen, settings, each) for each in (gpus, integrated_first))
    return [gpu for gpu in other if not gpu[0].integrated and gpu not in usual] + usual


def _numbered(adapters: Sequence[G], environ: Mapping[str, str]) -> list[list[G]]:
    """The GPUs in their vendor's order, each as its adapters: two drivers may list one GPU."""
    fastest_first = adapters[0].vendor == NVIDIA and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    gpus: dict[str | bytes, list[G]] = {}
    for adapter in adapters:
        gpus.setdefault(adapter.pci or adapter.uuid, []).append(adapter)

    def order(gpu: list[G]) -> tuple[bool, int, str]:
        return gpu[0].integrated, -max(each.compute_units for each in gpu) * fastest_first, gpu[0].pci

    return sorted(gpus.values(), key=order)


def _entries(name: str, value: str) -> list[str] | None:
    """Numbers and UUIDs, or None where the value restricts nothing."""
    if name == "ZE_AFFINITY_MASK":  # 1.0 is a tile of GPU 1.
        return [entry.partition(".")[0] for entry in value.split(",")] if value.strip() else None
    if name == "ONEAPI_DEVICE_SELECTOR":
        terms = re.findall(r"(?:^|;)\s*(?:level_zero|\*):([^;]*)", value.lower())
        entries = [entry.partition(".")[0].strip() for term in terms for entry in term.split(",")]
        return entries if terms and not {"*", "gpu"} & set(entries) else None
    return value.split(",")


def _chosen(gpus: list[list[G]], entries: list[str]) -> list[list[G]]:
    """As in CUDA, the list ends at the first entry that doesn't name one GPU."""
    chosen: list[list[G]] = []
    for entry in (entry.strip().lower() for entry in entries):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        elif uuid := re.fullmatch(r"(?:gpu|mig)-([0-9a-f][0-9a-f-]*)", entry):
            start = uuid[1].replace("-", "")
            matches = [gpu for gpu in gpus if any(_identifier(each).startswith(start) for each in gpu)]
        else:
            break
        if len(matches) != 1:
            break
        chosen += [gpu for gpu in matches if gpu not in chosen]
    return chosen


def _identifier(adapter: Gpu) -> str:
    """AMD's UUID in Vulkan is only its address, and ROCm's is a serial number."""
    if adapter.vendor == AMD and adapter.pci:
        with suppress(OSError):
            return (_PCI_DEVICES / adapter.pci / "unique_id").read_text().strip().rjust(16, "0")
    return adapter.uuid.hex()
