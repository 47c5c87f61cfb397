"""Attention on scores that aren't finite, against eager PyTorch in float64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.modules import compiled
from tileweld.model import programs as loading


def operands(length):
    """Head 0 is sound. Key 2 is hidden from query 1, and every key from query 0."""
    q, k, v = torch.randn(3, 5, length, 8)
    k[1, 2, 0] = q[2, 3, 0] = v[3, 2, 0] = torch.nan
    k[4, 2, 0] = torch.inf
    seen = torch.ones(length, length, dtype=torch.bool)
    seen[0] = seen[1, 2] = False
    return q, k, v, seen


@pytest.mark.parametrize(("rank", "mask"), [(4, "bool"), (4, "float"), (3, "bool"), (3, None)])
def test_only_a_wholly_masked_row_gives_zeros(rank, mask, monkeypatch):
    programs, original = [], loading.program_of
    monkeypatch.setattr(
        loading, "program_of", lambda *args, **kw: programs.append(original(*args, **kw)) or programs[-1]
    )
    fast = compiled(lambda q, k, v, mask: scaled_dot_product_attention(q, k, v, mask))
    for length in (20, 27):  # The second makes the length a Dim.
        *inputs, seen = operands(length)
        inputs = [x[None] if rank == 4 else x for x in inputs]
        bias = torch.zeros(length, length).masked_fill(~seen, -torch.inf)
        want = scaled_dot_product_attention(*(x.double() for x in inputs), bias.double() if mask else None)
        got = fast(*inputs, {"bool": seen, "float": bias, None: None}[mask])
        torch.testing.assert_close(got, want.float(), atol=1e-5, rtol=0, equal_nan=True)
        assert ["attention" in kernel.name for kernel in programs[-1].kernels].count(True) == 1
        assert not any("softmax" in kernel.name for kernel in programs[-1].kernels)


def test_a_safe_softmax_by_itself():
    scores = torch.tensor([[-torch.inf, -torch.inf], [torch.nan, -torch.inf], [torch.inf, 0], [0, -torch.inf]])
    want = torch.tensor([[0, 0], [torch.nan, torch.nan], [torch.nan, torch.nan], [1, 0]])
    torch.testing.assert_close(compiled(lambda x: torch.ops.aten._safe_softmax(x, -1))(scores), want, equal_nan=True)
