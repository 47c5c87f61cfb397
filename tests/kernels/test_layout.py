"""Constants as they lie in device memory."""

import numpy as np
import pytest

from tileweld.blueprint.index import Index
from tileweld.kernels.layout import Blocked


@pytest.mark.parametrize("block", [(8, 16), (4, 1), (1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_weight_is_where_a_kernel_looks_and_the_rest_is_zero(block, transposed):
    weights = np.arange(1, 2 * 11 * 19 + 1, dtype=np.float32).reshape(2, 11, 19)
    layout = Blocked(np.dtype("float16"), 11, 19, block, transposed)
    given = weights.swapaxes(1, 2) if transposed else weights
    packed = layout.pack(given).ravel()
    assert packed.nbytes == layout.nbytes(given.shape)
    assert np.count_nonzero(packed) == weights.size
    assert all(packed[layout.position(*map(Index, at)).offset] == value for at, value in np.ndenumerate(weights))
