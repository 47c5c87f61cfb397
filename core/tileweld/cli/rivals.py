"""Finds out whether another backend runs a model faster on the same device.

Each backend is timed in a process of its own. A broken driver may crash or hang, and an idle OpenCL context keeps an
NVIDIA GPU's clock up, which would flatter Vulkan.
"""

from __future__ import annotations

import json
import pickle
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tileweld.api import load
from tileweld.cli.output import device_json, duration
from tileweld.cli.stopwatch import samples, ways_to_run
from tileweld.errors import BackendUnavailable, TileweldError
from tileweld.runtime import Device
from tileweld.runtime.selection import devices, registry

_WAYS = {"resident_seconds": "with data on the device", "host_to_host_seconds": "from host to host"}
#: The share of the time below which a backend counts as faster.
_MARGIN = 0.9
#: The least runs and seconds for a figure. A GPU's clock takes some tenths of a second to rise.
_REPEATS, _SECONDS = 7, 0.2
_ANSWER = "tileweld answer: "


@dataclass(frozen=True)
class DeviceIdentity:
    """What identifies a device to another backend."""

    name: str
    software: bool
    #: Its place among its backend's devices of that name.
    ordinal: int
    #: Whether its backend has no other device of its kind.
    only: bool

    @classmethod
    def of(cls, device: Device, listed: Sequence[Device]) -> DeviceIdentity:
        kind = [each for each in listed if each.software == device.software]
        ordinal = sum(each.name == device.name and each.index < device.index for each in kind)
        return cls(device.name, device.software, ordinal, len(kind) == 1)

    def among(self, listed: Sequence[Device]) -> Device | None:
        """AMD's and Intel's drivers name one GPU differently in each API, so a sole device matches a sole device."""
        kind = [each for each in listed if each.software == self.software]
        if same := [each for each in kind if each.name == self.name][self.ordinal :]:
            return same[0]
        return kind[0] if self.only and len(kind) == 1 else None


@dataclass(frozen=True)
class TimingJob:
    model: Path
    #: For `tileweld.load`.
    options: Mapping[str, Any]
    feeds: Mapping[str, Any]
    place: DeviceIdentity
    #: Seconds to wait for one backend.
    patience: float

    def apart(self, backend: str) -> dict[str, Any] | None:
        """Gives the device and its "samples", or an "error". None if the backend hasn't that device."""
        command = [sys.executable, "-P", "-c", f"from {__name__} import answer; answer()"]
        try:
            task = pickle.dumps((self, backend))
            done = subprocess.run(command, input=task, capture_output=True, timeout=self.patience)
        except subprocess.TimeoutExpired:
            return {"backend": backend, "error": f"It gave no result within {self.patience:.0f} seconds"}
        for line in done.stdout.decode(errors="replace").splitlines():
            if line.startswith(_ANSWER):
                return json.loads(line.removeprefix(_ANSWER))
        return {"backend": backend, "error": f"It crashed with status {done.returncode}"}

    def here(self, backend: str) -> dict[str, Any] | None:
        try:
            if (device := self.place.among(devices(backend))) is None:
                return None
            with load(self.model, device=device, **self.options) as model:
                ways = ways_to_run(model, device, self.feeds)
                return device_json(device) | {"samples": {way: samples(ways[way], _REPEATS, _SECONDS) for way in _WAYS}}
        except BackendUnavailable:
            return None
        except TileweldError as error:
            return {"backend": backend, "error": str(error)}


def answer() -> None:
    """The child's side of `TimingJob.apart`."""
    trial, backend = pickle.load(sys.stdin.buffer)
    print(f"\n{_ANSWER}{json.dumps(trial.here(backend))}", flush=True)


def compare(trial: TimingJob, own: str, times: Mapping[str, float]) -> list[dict[str, Any]]:
    """Each other backend's medians, and the figures in which it is "faster" than `own`, whose medians are `times`.

    One that seems faster must also beat a second measurement of `own`, by more than the spread of both.
    """
    found = list(filter(None, (trial.apart(name) for name in registry().backends if name != own)))
    again: dict[str, list[float]] | None = None
    for rival in found:
        if (theirs := rival.pop("samples", None)) is None:
            continue
        rival |= {way: statistics.median(theirs[way]) for way in _WAYS}
        ahead = [way for way in _WAYS if rival[way] < _MARGIN * times[way]]
        if ahead and again is None:
            again = (trial.apart(own) or {}).get("samples", {})
        rival["faster"] = [way for way in ahead if again and _clearly_below(theirs[way], again[way])]
    return found


def _clearly_below(first: Sequence[float], second: Sequence[float]) -> bool:
    if statistics.median(first) >= _MARGIN * statistics.median(second):
        return False
    return statistics.quantiles(first)[-1] < statistics.quantiles(second)[0]


def advice(found: Sequence[Mapping[str, Any]], times: Mapping[str, float]) -> Iterator[str]:
    for rival in found:
        if "error" in rival:
            yield f"Note: {rival['backend']} couldn't be compared. {' '.join(rival['error'].split())}"
    for way, words in _WAYS.items():
        if best := min((each for each in found if way in each.get("faster", ())), key=lambda x: x[way], default=None):
            yield (
                f"Note: {best['backend']} is faster for this model on {best['name']}, {words}: {duration(best[way])} "
                f"against {duration(times[way])}. Choose it with --backend {best['backend']} --device {best['index']}"
            )
