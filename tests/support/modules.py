"""What the tests of the PyTorch front end share."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="tileweld", dynamic=dynamic, options={"fallback": False, **options})


def tensors(results):
    return [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]


def in_float64(module, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
    with torch.no_grad():
        return (copy.deepcopy(module).double() if isinstance(module, torch.nn.Module) else module)(*args, **kwargs)


def error(got, want):
    """The greatest relative error of any result."""
    pairs = list(zip(tensors(got), tensors(want), strict=True))
    assert pairs and all(a.shape == b.shape and a.isfinite().all() for a, b in pairs)
    return max(float((a.detach().double() - b).norm() / b.double().norm().clamp(min=1e-30)) for a, b in pairs)


def calibrated(module, images):
    """Statistics from a batch keep the signal alive through all layers."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.25, 0.75)
            torch.nn.init.normal_(layer.bias, 0.25, 0.25)
    with torch.no_grad():
        module.train()(images)
    return module.eval()
