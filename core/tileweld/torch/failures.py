"""What kernels found wrong, such as an index out of range. It is read along with the next result that the host needs.

Only the values that depend on the operator at fault get the error. The others stay usable.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import ref

from tileweld.errors import InputError
from tileweld.graph.tensor import Array
from tileweld.runtime.device import DeviceArray, Pending
from tileweld.torch.settings import RunFailure
from tileweld.torch.storage import Value

#: Runs since the first unread check, and those of them with checks, which each keep a recording from being used again.
_MOST_RUNS, _MOST_UNREAD = 256, 8


class _Run(NamedTuple):
    checks: tuple[Pending, ...]
    #: Its inputs and outputs, and their numbers. A reference is the same object for as long as any is kept.
    numbers: Sequence[int]
    values: Sequence[ref[Value]]
    #: As `Structure.spread`.
    spread: Callable[..., None]
    #: By a node's position, the user's line.
    lines: Mapping[int, str]


#: From the first run whose checks are unread.
_runs: list[_Run] = []
#: The checks that are on their way to the host.
_arriving: set[Pending] = set()
#: The errors that the user hasn't been told of.
untold: list[Exception] = []


def note(
    arrays: Sequence[DeviceArray],
    numbers: Sequence[int],
    values: Iterable[ref[Value]],
    spread: Callable[..., None],
    lines: Mapping[int, str],
) -> None:
    """Takes over the checks of the run that gave these arrays."""
    checks = arrays[0]._pending
    for array in arrays:
        array._pending = ()
    if checks or _runs:
        _runs.append(_Run(checks, numbers, [*values], spread, lines))
    if len(_runs) > _MOST_RUNS or (checks and sum(bool(run.checks) for run in _runs) > _MOST_UNREAD):
        settle()


def spread_to_all(
    outputs: Collection[int], errors: dict[int, Exception], failed: Sequence[tuple[int, Exception]]
) -> None:
    """For a run whose steps aren't known apart: any error spoils all its outputs."""
    if error := next(iter((*errors.values(), *dict(failed).values())), None):
        errors.update(dict.fromkeys(outputs, error))


def settle(array: DeviceArray | None = None) -> Array | Any:
    """Waits for all checks. It reads an array in the same wait."""
    checks = _unread()
    carrier = array if array is not None or not checks else checks[0].report
    try:
        if carrier is not None:
            carrier._pending = checks
            result = carrier.numpy()
    except InputError:
        assert carrier is not None
        carrier._pending = ()
        _blame()
        result = carrier.numpy()
    finally:
        if carrier is not None:
            carrier._pending = ()
    _runs.clear()
    _arriving.clear()
    return None if array is None else result


def start_reading(array: DeviceArray) -> Callable[[], Array]:
    """As `settle`, but the function waits for no run that is queued from now on."""
    unread = _unread()
    array._pending = tuple([check for check in unread if check not in _arriving])
    try:
        array.prefetch()
    finally:
        array._pending = ()
    _arriving.clear()
    _arriving.update(unread)

    def finish() -> Array:
        with suppress(InputError):
            result = array.numpy()
        if any(check.report is not None for check in unread):  # One has failed, or came with another array.
            return settle(array)
        while _runs and all(check.report is None for check in _runs[0].checks):
            del _runs[0]
        return result

    return finish


def _unread() -> tuple[Pending, ...]:
    return tuple([check for run in _runs for check in run.checks if check.report is not None])


def _blame() -> None:
    spoilt: dict[int, Exception] = {}
    for run in _runs:
        values = dict(zip(run.numbers, run.values, strict=True))
        errors = {number: spoilt[id(value)] for number, value in values.items() if id(value) in spoilt}
        failed = [_failure(message, run.lines) for check in run.checks for message in _message(check).splitlines()]
        failed = [*dict(reversed(failed)).items()][::-1]  # A step's first failure says it best.
        untold.extend(error for _, error in failed)
        run.spread(errors, failed)
        for number in errors.keys() & values.keys():
            spoilt[id(values[number])] = errors[number]
            if (value := values[number]()) is not None:
                value.error = errors[number]


def _message(check: Pending) -> str:
    try:
        if check.report is not None:
            check.judge(check.report.numpy())
    except InputError as error:
        return str(error)
    return ""


def _failure(message: str, lines: Mapping[int, str]) -> tuple[int, Exception]:
    """A check's message names its step, as `Step.label` does. Position -1 stands for any."""
    found = re.search(r" node '(\d+)'", message)
    at = int(found[1]) if found else -1
    return at, RunFailure(message.replace(found[0], f" at {lines[at]}" if at in lines else "") if found else message)


def raise_if_failed(value: Value) -> None:
    if value.error is not None:
        untold[:] = (error for error in untold if error is not value.error)
        raise type(value.error)(*value.error.args)
