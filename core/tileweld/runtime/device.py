"""A device and the arrays on it, as users see them."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import ref

import numpy as np

from tileweld.blueprint.capabilities import Capabilities
from tileweld.dtypes import DTYPES, FLOAT32, FLOAT64, INT32, INT64, TABLE, carrier, is_float, named
from tileweld.errors import InputError, LimitError, TileweldError
from tileweld.graph.tensor import Array, Shape
from tileweld.plugin.backend import Backend, Bytes, DeviceInfo, Transfer
from tileweld.runtime.feeds import as_array, as_bytes, cast, fits_one_word, live_part
from tileweld.runtime.session import Block, Session

#: Elements that take no longer to copy than the device takes to answer.
_SMALL = 1 << 17
_lock = threading.Lock()


class Device:
    """One device of one backend. `tileweld.devices()` lists them. It is opened on first use, and again after `close`.

    `Device(backend)` wraps a `Backend` object that no plugin has registered.
    """

    def __init__(self, backend: Backend, index: int = 0, info: DeviceInfo | None = None) -> None:
        self._backend = backend
        self._info = info or backend.devices()[index]
        #: Its place in `tileweld.devices(backend)`.
        self.index = index
        #: A list, so that views with other capabilities share it.
        self._current: list[Session] = []

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def driver(self) -> str:
        return self._info.driver

    @property
    def memory(self) -> int:
        """Bytes of device memory; 0 if unknown."""
        return self._info.memory

    @property
    def capabilities(self) -> Capabilities:
        return self._info.capabilities

    @property
    def software(self) -> bool:
        """Whether it is a driver that runs on the CPU."""
        return self.capabilities.kind == "cpu"

    def with_capabilities(self, capabilities: Capabilities) -> Device:
        """Gives a view of this device, on the same runtime, for which the core compiles as if it had `capabilities`."""
        view = Device(self._backend, self.index, dataclasses.replace(self._info, capabilities=capabilities))
        view._current = self._current
        return view

    def upload(self, array: Any, dtype: Any = None) -> DeviceArray:
        """Copies an array to the device, as `dtype` if one is given. Otherwise float64 becomes float32."""
        source = as_array(array, "The array")
        shown = _type_of(array, source, dtype)
        stored = shown if shown in DTYPES or shown == FLOAT64 else carrier(shown)
        if not is_float(shown):
            source = cast(source, shown, "The array")
        # An int64 that fits takes one word, which also suits an input of int32.
        if stored == INT64 and fits_one_word(source):
            stored = INT32
        return self._put(source, shown, stored)

    def _put(self, source: Array, shown: np.dtype, stored: np.dtype) -> DeviceArray:
        size, limit = source.size * stored.itemsize, self.capabilities.max_buffer_bytes
        if size > limit:
            raise LimitError(f"The array takes {size:,} bytes, and a buffer on {self} holds {limit:,}. Split it")
        is_rounded = is_float(stored) and source.dtype != stored
        source = cast(source, stored, "The array") if is_rounded else np.asarray(source, stored, order="C")
        session = self._session()
        with session.lock:
            result = DeviceArray(self, session, session.block(size), source.shape, shown, stored)
            if size:
                session.open().write(result._block.buffer, as_bytes(source))
        return result

    def synchronize(self) -> None:
        """Waits for all queued work."""
        for session in self._current[:]:
            session.synchronize()

    def close(self) -> None:
        """Waits for queued work, and releases the device. Its Programs and arrays can't be used afterwards."""
        with _lock:
            sessions, self._current[:] = self._current[:], []
        for session in sessions:
            session.close()

    def _session(self) -> Session:
        with _lock:
            if not self._current:
                self._current.append(Session(self._backend, self.index, str(self)))
            return self._current[0]

    def __reduce__(self) -> Any:
        raise TileweldError("A Device can't be pickled or copied. Pass its .backend and .index instead")

    def __str__(self) -> str:
        return f"{self.name} ({self.backend})"

    def __repr__(self) -> str:
        return f"Device(backend={self.backend!r}, index={self.index}, name={self.name!r})"


def _type_of(given: Any, array: Array, dtype: Any) -> np.dtype:
    """The type of an uploaded array. `array` is what was given, as one of NumPy's own types."""
    if dtype is None:
        own = given.dtype if isinstance(given, np.ndarray) and given.dtype in DTYPES else array.dtype
        return FLOAT32 if own.kind == "f" and own.itemsize > 4 else named(own.name)
    try:
        name = dtype if isinstance(dtype, str) and dtype in TABLE else np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in DTYPES.names and not (name in TABLE and hasattr(np, name)):
        raise InputError(f"Devices have no type {dtype!r}. Choose from {', '.join(DTYPES.names)}")
    return named(name)


@dataclasses.dataclass(eq=False, slots=True)
class Pending:
    """What a run reported, until that has been found sound, and a function of it that raises if the run failed."""

    report: DeviceArray | None
    judge: Callable[[Array], None]


class DeviceArray:
    """An immutable array on a device, from `Device.upload` or `Program.run(to_host=False)`."""

    __slots__ = (
        *("__weakref__", "_arriving", "_block", "_family", "_pending", "_capacity", "_session", "_stored", "_widened"),
        *("device", "dtype", "shape"),
    )

    def __init__(
        self, device: Device, session: Session, block: Block, shape: Shape, dtype: np.dtype, stored: np.dtype
    ) -> None:
        self._block = block
        block.owner = ref(self, block.offer)
        self._session = session
        #: The type in device memory: int32 for an int64 whose values are known to fit.
        self._stored = stored
        #: Checks of the runs that made it, which nobody has waited for yet.
        self._pending: tuple[Pending, ...] = ()
        #: Finishes a copy to the host that has been started.
        self._arriving: Callable[[], Sequence[Bytes]] | None = None
        #: The shape of its memory, in which its own elements come first along each axis.
        self._capacity = shape
        #: Once it has been extended: the array that owns the block (None for itself), and all that lie in it.
        self._family: tuple[DeviceArray | None, list[ref[DeviceArray]]] | None = None
        #: For such an int64, its copy with two words for each element, once a run has needed that.
        self._widened: DeviceArray | None = None
        self.device = device
        self.shape = shape
        self.dtype = dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def prefetch(self) -> None:
        """Starts to copy it to the host, so that `numpy` will wait for no run that is queued from now on."""
        with self._session.lock:
            if self._arriving is None and self.size:
                self._arriving = self._start_reading(math.prod(self._span) * self._stored.itemsize)

    def numpy(self) -> Array:
        """Waits for the array, and copies it to the host."""
        with self._session.lock:
            if self._pending and math.prod(self._capacity) <= _SMALL:
                self.prefetch()
            arriving, self._arriving = self._arriving, None
        if arriving is not None:
            out = arriving()[0].view(self._stored).reshape(self._span)
        else:
            self._settle()
            out = np.empty(self._span, self._stored)
            with self._session.lock:
                runtime = self._session.open()
                if self.size:
                    runtime.read(self._block.buffer, as_bytes(out))
        return live_part(out, self.shape).astype(self.dtype, copy=False)

    @property
    def _span(self) -> Shape:
        """The shape of as much of its memory as holds all its elements."""
        first = next((axis + 1 for axis, size in enumerate(self.shape) if size > 1), self.ndim)
        return self.shape[:first] + self._capacity[first:]

    def _settle(self) -> None:
        if any(pending.report is not None for pending in self._pending):
            self._start_reading(0)()
        self._pending = ()

    def _start_reading(self, size: int) -> Callable[[], Sequence[Bytes]]:
        """Its first bytes come with the reports of the runs that it depends on. The function raises if one failed."""
        session, unread = self._session, [(x, report) for x in self._pending if (report := x.report) is not None]
        downloads = [Transfer(report._block.buffer, report.size * report._stored.itemsize) for _, report in unread]
        with session.lock:
            finish = session.open().start_reading(downloads + [Transfer(self._block.buffer, size)] * bool(size))

        def arrive() -> Sequence[Bytes]:
            with session.lock:
                session.open()
                copies = finish()
            for (pending, _), copy in zip(unread, copies, strict=False):
                pending.judge(copy)
                pending.report = None
            return copies[len(unread) :]

        return arrive

    def _extended(self, shape: Shape) -> DeviceArray | None:
        """A longer array in the same memory, for a run to fill. None if another one already has those elements."""
        with self._session.lock:
            if self._family is None:
                self._family = None, [ref(self)]
            owner, members = self._family
            while (longest := members[-1]()) is None:
                members.pop()
            if longest is not self:
                return None
            longer = object.__new__(DeviceArray)
            longer._block, longer._session, longer._stored = self._block, self._session, self._stored
            longer._pending, longer._capacity, longer._family = self._pending, self._capacity, (owner or self, members)
            longer.device, longer.shape, longer.dtype, longer._arriving = self.device, shape, self.dtype, None
            longer._widened = None
            if len(members) > 1 and members[-2]() is None:
                del members[-2]
            members.append(ref(longer))
            return longer

    def _as(self, dtype: np.dtype, shape: Shape) -> DeviceArray:
        """The same bytes, which lie densely, as other elements."""
        other = object.__new__(DeviceArray)
        other._block, other._session, other._pending = self._block, self._session, self._pending
        other.device, other.dtype, other._stored, other.shape, other._capacity = self.device, dtype, dtype, shape, shape
        other._family, other._arriving, other._widened = (self, [ref(other)]), None, None
        return other

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A DeviceArray can't reach the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU, where `__dlpack__` puts its copy. No other library can use a backend's own memory."""
        return 1, 0

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("A DeviceArray can't reach the host without a copy")
        return self.numpy().__dlpack__(**options)

    # A second object on the same block would free it early. The array is immutable, so it is its own copy.
    def __copy__(self) -> DeviceArray:
        return self

    def __deepcopy__(self, memo: Any) -> DeviceArray:
        return self

    def __reduce__(self) -> NoReturn:
        raise TileweldError("A DeviceArray can't be pickled. Pickle its .numpy()")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"
