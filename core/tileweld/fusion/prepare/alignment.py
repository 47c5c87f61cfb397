"""Decides how to reshape a contraction's operands for matrix units: rows of whole vectors, and enough tiles.

A row that isn't whole words, such as 127 float16 values, is loaded an element at a time. That leaves matrix units
waiting two thirds of the time.
"""

import math

from tileweld.blueprint.capabilities import Capabilities, fragment_shape, has_warpgroups_for
from tileweld.dtypes import FLOAT16, FLOAT32, HALVES, is_float
from tileweld.fusion.reach import VIEWS, column_parts, is_stored_matrix
from tileweld.graph.primitives import Constant, Contraction, Conv2d, Iota, Matmul, Permute, Reshape
from tileweld.graph.sizes import at_most, is_fixed, typical
from tileweld.graph.tensor import Tensor

#: A padded copy costs a pass over memory and a launch. It pays only with so many multiplications for each element that
#: is copied, and so many in all.
_MIN_REUSE = 256
_MIN_PRODUCTS = 10**8
#: The side of a tile that keeps matrix units busy, and the least depth that is worth writing a partial sum for.
_TILE, _MIN_SPLIT = 128, 512
#: Without warpgroups a step takes twice as long, so smaller savings pay, such as those of a tile this wide.
_WIDE_TILE = 160
#: For a convolution: the channels of one step, the least depth of a split, the least that splitting must take off the
#: depth, and the most splits.
_STEP, _MIN_CHANNEL_SPLIT, _MIN_SAVED, _MAX_CHANNEL_SPLITS = 64, 1024, 4096, 12
#: Tiles for each compute unit, at most. Somewhat larger ones then fill the device once.
_CROWDING = 1.25
#: The most parts of a concatenation that a product reads in place. Each has code of its own.
_MAX_PARTS = 4


def depth_padding(
    op: Contraction, x: Tensor, weights: Tensor, results: int, capabilities: Capabilities, half: bool
) -> int:
    """How many zeros to add to each row of `x`."""
    element, depth = FLOAT16 if half and x.dtype == FLOAT32 else x.dtype, x.shape[-1]
    if not _on_matrix_units(x, capabilities, half) or not op.is_dense or not is_fixed(depth):
        return 0
    extra = -depth % (16 // element.itemsize)
    if depth * element.itemsize % 4 == 0 or extra > depth // 2:
        return 0
    products = results * op.terms(x.shape, weights.shape)
    largest = max(typical(x.size), typical(weights.size)) // depth * (depth + extra) * x.dtype.itemsize
    pays = not at_most(products, _MIN_PRODUCTS - 1) and typical(products) >= _MIN_REUSE * typical(x.size)
    return extra if pays and largest <= min(capabilities.max_buffer_bytes, 2**30) else 0


def joins_pixels(op: Contraction, x: Tensor, weights: Tensor, capabilities: Capabilities, half: bool) -> bool:
    """Whether a convolution that cuts an image into patches should read each row of a patch as one pixel."""
    if not (_on_matrix_units(x, capabilities, half) and isinstance(op, Conv2d) and op.is_dense):
        return False
    (outputs, _, taps, channels), sides = weights.shape, op.padding[1::2]
    abut = (op.stride[1], op.dilation[1], x.shape[2] % taps, sides) == (taps, 1, 0, (0, 0))
    pays = outputs >= _MIN_REUSE and not at_most(outputs * x.size, _MIN_PRODUCTS - 1)
    return abut and pays and channels < 8 and channels * taps % 8 == 0 and is_stored_matrix(weights)


def reads_in_parts(op: Contraction, x: Tensor, weights: Tensor, capabilities: Capabilities) -> bool:
    """Whether warpgroups will take each stretch of concatenated rows from where it lies, so that they need no copy."""
    parts, has_warpgroups = column_parts(x), x.dtype in HALVES and has_warpgroups_for(x.dtype, capabilities)
    if op != Matmul() or not has_warpgroups or not 1 < len(parts) <= _MAX_PARTS or not is_fixed(x.size, weights.size):
        return False
    is_large = weights.size == math.prod(weights.shape[-2:]) and x.size >= _TILE * x.shape[-1]
    return is_large and is_stored_matrix(weights) and all(map(_lies_in_steps, parts))


def _lies_in_steps(x: Tensor) -> bool:
    """Whether each step of its rows is contiguous in memory."""
    while x.shape[-1] % _STEP == 0:
        keeps_rows = isinstance(x.op, Reshape) or (isinstance(x.op, Permute) and x.op.axes[-1] == x.ndim - 1)
        if not keeps_rows:
            return not isinstance(x.op, (*VIEWS, Constant, Iota))
        x = x.inputs[0]
    return False


def split_k_count(op: Contraction, x: Tensor, weights: Tensor, capabilities: Capabilities, half: bool) -> int:
    """Split-K: how many workgroups share each sum, where tiles that suit matrix units would leave the device idle."""
    if not _on_matrix_units(x, capabilities, half) or not is_stored_matrix(weights):
        return 1
    if isinstance(op, Conv2d):
        return _channel_splits(op, x, weights, capabilities)
    if op != Matmul():
        return 1
    depth, columns = weights.shape[-2:]
    rows, splits = x.size // depth, 1
    if (
        weights.size == depth * columns
        and is_fixed(rows, depth, columns)
        and rows >= _TILE // 8
        and depth >= 2 * columns
    ):
        width = _WIDE_TILE if columns % _WIDE_TILE == 0 and not capabilities.squad_memory else _TILE
        most = min(capabilities.compute_units // (-(-rows // _TILE) * -(-columns // width)), depth // _MIN_SPLIT, 8)
        while 2 * splits <= most and depth % (2 * splits * _TILE) == 0:
            splits *= 2
    return splits


def _channel_splits(op: Conv2d, x: Tensor, weights: Tensor, capabilities: Capabilities) -> int:
    """A convolution's sums are split by channel. Adding the parts takes a launch, so it must save a long chain."""
    if not op.is_dense or not is_fixed(x.size) or not is_float(x.dtype):
        return 1
    (*pixels, outputs), _ = op.infer(x, weights)
    depth, tiles = op.terms(x.shape, weights.shape), -(-math.prod(pixels) // _TILE) * -(-outputs // _TILE)
    most = min(int(_CROWDING * capabilities.compute_units) // tiles, depth // _MIN_CHANNEL_SPLIT, _MAX_CHANNEL_SPLITS)
    splits = max((count for count in range(2, most + 1) if x.shape[3] % (count * _STEP) == 0), default=1)
    least = _MIN_SAVED if capabilities.squad_memory or math.prod(pixels) < _TILE else _MIN_SAVED // 2
    return splits if depth - depth // splits >= least else 1


def _on_matrix_units(x: Tensor, capabilities: Capabilities, half: bool) -> bool:
    element = FLOAT16 if half and x.dtype == FLOAT32 else x.dtype
    return capabilities.kind == "gpu" and fragment_shape(element, capabilities) is not None
