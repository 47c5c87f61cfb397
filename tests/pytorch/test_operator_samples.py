"""PyTorch's own samples (OpInfo), through torch.compile on a device, against eager PyTorch in float64."""

import os
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tileweld import torch_backend
from tileweld.frontends.torch import partition

pytestmark = pytest.mark.full
N = int(os.environ.get("N", 4))
DT = [getattr(torch, n) for n in os.environ.get("DT", "float32").split()]


def call(op, sample, tensors=None):
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    if tensors is not None:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
    x, args, kwargs = tree_unflatten(leaves, spec)
    return op(x, *args, **kwargs)
