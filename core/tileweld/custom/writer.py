"""All that a user's `write` function is given. docs/kernels.md is its manual."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from tileweld.custom import lines
from tileweld.custom.recorder import Recorder, check_tile
from tileweld.dtypes import BOOL, FLOAT32, INT32, is_float
from tileweld.errors import GraphError
from tileweld.graph import ops
from tileweld.graph.ops import call
from tileweld.graph.primitives.custom import Extent, Script
from tileweld.graph.sizes import Size, is_fixed
from tileweld.graph.tensor import Shape, Tensor


def _register(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if is_float(dtype) else BOOL if dtype == BOOL else INT32


def _tile(value: Any, dtype: np.dtype | None = None) -> Tensor:
    if isinstance(value, TileVariable | KernelTensor):
        raise GraphError(
            f"{value!r} is not a tile. Take one with {'.get()' if isinstance(value, TileVariable) else '[i]'}"
        )
    tile = call.tensor(value, dtype)
    if dtype is not None and _register(tile.dtype) != _register(dtype):
        raise GraphError(f"the value is {tile.dtype}, but must be {dtype}. Convert with tw.cast")
    return tile if dtype is None or tile.dtype == dtype else ops.cast(tile, dtype)


def _fitted(recorder: Recorder, tile: Tensor, shape: Shape) -> int:
    if tile.ndim > len(shape) or any(a not in (1, b) for a, b in zip(tile.shape[::-1], shape[::-1], strict=False)):
        raise GraphError(f"a tile of shape {tile.shape} doesn't fit shape {shape}")
    return recorder.number(tile, shape)


class TileVariable:
    """A tile that can change, and so carries a value round a loop or out of a block."""

    __array_ufunc__ = None

    def __init__(self, recorder: Recorder, first: Tensor) -> None:
        self._recorder, self._shape = recorder, first.shape
        self._declared = recorder.add("variable", [recorder.number(first)], None, first.size, first.dtype)

    def get(self) -> Tensor:
        recorder, declared = self._recorder, self._declared
        return recorder.tile(
            recorder.add("get", [recorder.seen(declared)], None, declared.count, declared.dtype), self._shape
        )

    def set(self, value: Any) -> None:
        recorder, declared = self._recorder, self._declared
        args = [recorder.seen(declared), _fitted(recorder, _tile(value, declared.dtype), self._shape)]
        recorder.add("set", args, None, declared.count)

    def __repr__(self) -> str:
        return f"the variable from {self._declared.line}"


class KernelTensor:
    """An operand or a result, in device memory."""

    __array_ufunc__ = None
    __iter__ = None

    def __init__(self, recorder: Recorder, number: int, shape: Shape, dtype: np.dtype, is_result: bool) -> None:
        self._recorder, self._number, self._is_result = recorder, number, is_result
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    def __repr__(self) -> str:
        return f"{'result' if self._is_result else 'operand'} {self._number} ({self.dtype}, shape {self.shape})"

    def __getitem__(self, key: Any) -> Tensor:
        if self._is_result:
            raise GraphError(f"{self} can only be written. Keep what you need again in a k.variable")
        recorder, (coordinates, shape) = self._recorder, self._coordinates(key)
        args, dtype = [recorder.number(x, shape) for x in coordinates], _register(self.dtype)
        tile = recorder.tile(recorder.add("load", args, self._number, int(np.prod(shape)), dtype), shape)
        for coordinate, size in zip(coordinates, self.shape, strict=True):
            if not is_fixed(size):  # Its memory goes on past its length, and may hold anything there.
                tile = ops.where(coordinate < size, tile, call.constant(0, dtype))
        return tile

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._is_result:
            raise GraphError(f"{self} can only be read. A kernel's results follow its operands")
        recorder, (coordinates, shape) = self._recorder, self._coordinates(key)
        # A float is rounded only if it reaches memory, as that of any operator is.
        tile = _tile(value, FLOAT32 if is_float(self.dtype) else self.dtype)
        args = [_fitted(recorder, tile, shape), *(recorder.number(x, shape) for x in coordinates)]
        recorder.add("store", args, self._number, int(np.prod(shape)))

    def _coordinates(self, key: Any) -> tuple[list[Tensor], Shape]:
        """A tile of coordinates for each axis, and the shape that they broadcast to."""
        parts = list(key) if isinstance(key, tuple) else [key]
        if len(parts) > self.ndim:
            raise GraphError(f"{self} has {self.ndim} axes, but is given {len(parts)} indices")
        parts += [slice(None)] * (self.ndim - len(parts))
        tiles = [self._index(part, axis) for axis, part in enumerate(parts)]
        # Each slice has an axis of its own. Tiles of indices share theirs, which lie where the first of them does.
        shared = [at for at, part in enumerate(parts) if not isinstance(part, slice) and tiles[at].ndim]
        shapes = {at: tiles[at].shape for at, part in enumerate(parts) if isinstance(part, slice)}
        shapes |= {first: np.broadcast_shapes(*(tiles[at].shape for at in shared)) for first in shared[:1]}
        for at, tile in enumerate(tiles):
            after = sum(len(shape) for other, shape in shapes.items() if other > (shared[0] if at in shared else at))
            tiles[at] = ops.reshape(tile, tile.shape + (1,) * after) if tile.ndim else tile
        check_tile(shape := sum((shapes[at] for at in sorted(shapes)), ()))
        return tiles, shape

    def _index(self, part: Any, axis: int) -> Tensor:
        size = self.shape[axis]
        if isinstance(part, slice):
            if any(isinstance(end, Tensor | Size) for end in (part.start, part.stop, part.step)):
                raise GraphError("a slice's ends must be fixed numbers. For a tile that moves, use i + np.arange(n)")
            check_tile((1,) if is_fixed(size) else (size,))
            check_tile((len(span := range(size)[part]),))
            return call.constant(span)
        if isinstance(part, int | np.integer) and not isinstance(part, bool):
            if is_fixed(size) and size and not -size <= part < size:
                raise GraphError(f"index {part} is out of range for axis {axis} of {self}")
            part = size + int(part) if part < 0 else part
        if part is None or part is ... or (tile := _tile(part)).dtype.kind not in "iu":
            raise GraphError(f"an index must be an integer, a tile of integers or a slice, but is {part!r}")
        return _tile(tile, INT32)


class KernelWriter:
    """Records what each invocation of a grid does. Invocations are independent, and run in any order."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._outermost = recorder, recorder.body
        self._grid: tuple[Extent, ...] | None = None
        #: The lines of blocks that have been asked for and not entered.
        self._unentered: list[str] = []

    def grid(self, *sizes: int) -> Any:
        """Launches an invocation for each point of this shape. Gives its coordinate, or a tuple of several."""
        recorder = self._recorder
        if self._grid is not None or recorder.body is not self._outermost:
            raise GraphError("a kernel has one grid. Call k.grid once, outside any `with` block")
        self._grid = tuple(recorder.extent(call.size(size, "a grid's size", least=0)) for size in sizes)
        coordinates = tuple(recorder.tile(recorder.add("grid", (), axis, 1, INT32)) for axis in range(len(sizes)))
        return coordinates[0] if len(sizes) == 1 else coordinates

    def loop(self, count: int) -> AbstractContextManager[Tensor]:
        """`with k.loop(count) as i` repeats a block on the device, with i from 0 to count - 1."""
        if isinstance(count, Tensor):
            raise GraphError("a loop's count can't be a tile. Loop to its greatest value, with k.when(i < count)")
        count = count if isinstance(count, Size) else call.integer(count, "a loop's count")
        if is_fixed(count) and count >= 2**31:
            raise GraphError(f"a loop's count must be below 2**31, but is {count:,}")
        self._unentered.append(lines.current())
        return self._block("loop", [], self._recorder.extent(max(count, 0) if is_fixed(count) else count))

    def when(self, condition: Tensor) -> AbstractContextManager[Any]:
        """`with k.when(condition)` runs a block only in the invocations for which that holds."""
        if isinstance(condition, bool):
            raise GraphError(f"the condition is Python's {condition}. To compare tiles for equality, use tw.equal")
        if (tile := _tile(condition)).dtype != BOOL or tile.size != 1:
            raise GraphError(f"a condition must be one bool, but is {tile.dtype} of shape {tile.shape}")
        self._unentered.append(lines.current())
        return self._block("when", [tile], None)

    def variable(self, first: Any) -> TileVariable:
        """It keeps the shape and type of its first value: a tile, a number or a NumPy array."""
        return TileVariable(self._recorder, _tile(first))

    @contextmanager
    def _block(self, kind: Any, tiles: list[Tensor], detail: Extent | None) -> Iterator[Tensor]:
        self._unentered.pop()
        recorder = self._recorder
        with recorder.block(kind, [recorder.number(tile) for tile in tiles], detail) as head:
            yield recorder.tile(head)

    def _finish(self) -> Script:
        if self._unentered:
            raise lines.Mistake.at(self._unentered[0], "this block is never entered. Begin the line with `with`")
        return Script(self._grid or (), tuple(self._outermost))
