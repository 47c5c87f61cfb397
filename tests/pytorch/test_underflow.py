"""Logarithms of what float32 holds only as a subnormal, against eager PyTorch in float64."""

import torch
from torch.nn import functional

from support.modules import compiled, in_float64


def logarithms(x):
    shares = x.softmax(-1)
    return (
        shares.log(),
        shares.t()[1].log2(),
        shares.gather(1, x.argmin(1, keepdim=True)).log(),
        x.sigmoid().log(),
        x.exp().sum(1).log(),
        x.exp().mean(0).log10(),
        functional.softplus(x).log(),
        functional.logsigmoid(x),
        torch.xlogy(x, shares),
        torch.logaddexp(x, x.flip(0)),
        torch.logit(x.sigmoid()),
    )


def test_logarithms_of_exponentials():
    fast, x = compiled(logarithms), torch.tensor([[0.0, -95, -3], [-96, -92, -100], [1, -99, 2], [0, 0, -90]])
    for rows in (2, 4):  # The second makes the length a Dim.
        want = [each.float() for each in in_float64(logarithms, x[:rows])]
        torch.testing.assert_close(fast(x[:rows]), want, atol=1e-5, rtol=1e-6)
