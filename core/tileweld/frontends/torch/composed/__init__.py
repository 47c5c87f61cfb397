"""Decompositions that PyTorch lacks. None writes, or lets data decide a shape. One may return NotImplemented."""

from tileweld.frontends.torch.composed import gradients, histograms, indexing, orders, windows  # noqa: F401
from tileweld.frontends.torch.composed.table import DECOMPOSED

__all__ = ["DECOMPOSED"]
