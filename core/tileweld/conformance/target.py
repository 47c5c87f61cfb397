"""A device under test, and the running of one case on it."""

from __future__ import annotations

import shlex
import time
import traceback

import numpy as np

from tileweld.conformance.case import Case
from tileweld.conformance.guard import GUARD_BYTES, GuardedBackend
from tileweld.conformance.result import Failure, Result, Status, Unsupported
from tileweld.conformance.switches import switched
from tileweld.conformance.trial import Trial
from tileweld.runtime.device import Device

_guarded: dict[tuple[Device, bool], Device] = {}


class Target:
    """A device, with the capabilities that a switch leaves it.

    Guard zones catch stray writes, but hide stray reads from a memory checker, so run one without them.
    """

    def __init__(self, device: Device, switch: str = "native", guard_zones: bool = True) -> None:
        self.device, self.switch, self.guard_zones = device, switch, guard_zones
        self.capabilities = switched(device.capabilities, switch)
        self.label = device.backend + f":{device.index}" * bool(device.index) + f"/{switch}" * (switch != "native")

    def command(self, case: str) -> str:
        words = ["tileweld", "conform", "--backend", self.device.backend, "--device", str(self.device.index)]
        words += ["--switch", self.switch] * (self.switch != "native") + ["--no-guard-zones"] * (not self.guard_zones)
        return shlex.join([*words, "-k", case])

    def run(self, case: Case) -> Result:
        """Runs a case in this process, with no program cache."""
        key = (self.device, self.guard_zones)
        if key not in _guarded:
            backend = GuardedBackend(self.device._backend, GUARD_BYTES * self.guard_zones)
            _guarded[key] = Device(backend, self.device.index, self.device._info)
        trial = Trial(case.name, _guarded[key].with_capabilities(self.capabilities))
        status: Status = "failed"
        message, source, start = "", "", time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                case.body(trial)
            assert trial.checks, "the case checked nothing"
            status = "passed"
        except Unsupported as reason:
            status, message = "unsupported", str(reason)
        except Failure as failure:
            trial.failures.append(failure)
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[-6:]).rstrip()
            trial.failures.append(Failure(f"{type(error).__name__}: {error}\n{frames}"))
            # The device may be lost, which would fail every later case too.
            self.close()
        if trial.failures:
            status, message = "failed", "\n".join(map(str, trial.failures))
            source = next((failure.source for failure in trial.failures if failure.source), "")
        seconds, command = time.perf_counter() - start, self.command(case.name)
        return Result(case.name, self.label, status, seconds, message, source, command, trial.evidence())

    def close(self) -> None:
        """Releases the device. The next case opens it again."""
        if (guarded := _guarded.pop((self.device, self.guard_zones), None)) is not None:
            try:
                guarded.close()
            except Exception:
                traceback.print_exc()
