"""`torch.tileweld`, with the functions of `torch.cuda` that make sense for it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tileweld.errors import TileweldError
from tileweld.torch import copies, failures, structures
from tileweld.torch.opaque import opaque
from tileweld.torch.programs import drop_recordings, held
from tileweld.torch.randomness import default_generator
from tileweld.torch.record import record
from tileweld.torch.settings import NAME, counts, lock, settings
from tileweld.torch.turns import turns

default_generators = (default_generator,)
#: Activation checkpointing saves and restores a device's generator only if this is true.
_initialized = True


@opaque
def stats() -> dict[str, Any]:
    """What the device has done so far. `fallbacks` counts the calls of each operator that PyTorch ran on the CPU."""
    with lock:
        record.flush()
        return {field.name: getattr(counts, field.name) for field in dataclasses.fields(counts)} | {
            "fallbacks": dict(counts.fallbacks)
        }


@opaque
def is_available() -> bool:
    try:
        return settings.device is not None
    except TileweldError:
        return False


@opaque
def synchronize(device: Any = None) -> None:
    """Runs all that is recorded, and waits for it. It raises any error that nothing has told of yet."""
    turns.take()
    with lock:
        record.flush()
        turns.end()
        failures.settle()
        settings.device.synchronize()
        if failures.untold:
            error = failures.untold[0]
            failures.untold.clear()
            raise type(error)(*error.args)


@opaque
def memory_allocated(device: Any = None) -> int:
    """The bytes of the tensors on the device."""
    with lock:
        record.flush()
        return sum(held.values())


def max_memory_allocated(device: Any = None) -> int:
    return max(memory_allocated(), record.peak)


def reset_peak_memory_stats(device: Any = None) -> None:
    record.peak = memory_allocated()


def memory_stats(device: Any = None) -> dict[str, int]:
    sizes = {"current": memory_allocated(), "peak": max_memory_allocated()}
    kinds = ("allocated", "active", "reserved")
    return {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in sizes.items()}


def reset_accumulated_memory_stats(device: Any = None) -> None:
    """It keeps no totals."""


@opaque
def empty_cache() -> None:
    """Frees the Programs' intermediates, and the buffers that only their recordings hold."""
    with lock:
        record.flush()
        structures.forget_all()
        drop_recordings()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """Free and total bytes. It knows only of this process's tensors."""
    return settings.device.memory - memory_allocated(), settings.device.memory


@opaque
def manual_seed(seed: int) -> None:
    default_generator.manual_seed(int(seed))


manual_seed_all, seed, seed_all = manual_seed, default_generator.seed, default_generator.seed
initial_seed = default_generator.initial_seed
memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats


@opaque
def get_rng_state(device: Any = None) -> torch.Tensor:
    return default_generator.get_state()


@opaque
def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    default_generator.set_state(state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(states: Iterable[torch.Tensor]) -> None:
    (state,) = states
    set_rng_state(state)


def get_device_name(device: Any = None) -> str:
    return settings.device.name


def get_device_properties(device: Any = None) -> Any:
    units = settings.device.capabilities.compute_units
    return SimpleNamespace(name=get_device_name(), total_memory=settings.device.memory, multi_processor_count=units)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    return False


def device_count() -> int:
    return int(is_available())


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if (device if isinstance(device, int) else torch.device(device).index or 0) > 0:
        raise RuntimeError(f"There is no device {device}: a process has one. Choose it with tileweld.torch.configure")


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    yield


class Stream(torch.Stream):
    """All work goes to one queue, in the program's order, so no stream need wait for another."""

    def __new__(cls, device: Any = None, priority: int = 0, **_: Any) -> Any:
        return super().__new__(cls, NAME)

    def synchronize(self) -> None:
        synchronize()

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record()
        return event


def current_stream(device: Any = None) -> Stream:
    return Stream()


def set_stream(stream: Any) -> None:
    pass


default_stream, stream = current_stream, device


class Event(torch.Event):
    """It waits for the device as it is recorded, unless copies to the host are being put off."""

    _time: float | None = None
    _copies: Sequence[Callable[[], object]] = ()

    def __new__(cls, enable_timing: bool = False, **_: Any) -> Any:
        return super().__new__(cls, NAME)

    def record(self, stream: Any = None) -> None:
        if unfinished := copies.put_off.get():
            self._copies, unfinished[:] = [*self._copies, *unfinished], []
        else:
            synchronize()
        self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        with lock:
            unfinished, self._copies = self._copies, ()
            for finish in unfinished:
                finish()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end: "Event") -> float:
        if self._time is None or end._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end._time - self._time)
