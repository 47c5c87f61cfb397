"""A few steps of training follow the CPU's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, groups=2, bias=False), nn.BatchNorm2d(6), nn.ReLU(True))
        self.second = nn.ConvTranspose2d(6, 8, 2, 2)
        self.norm, self.last = nn.LayerNorm(8), nn.Linear(8, 5)

    def forward(self, x):
        tokens = self.norm(self.second(self.first(x)).flatten(2).mT)[:, None]
        return self.last(functional.scaled_dot_product_attention(tokens, tokens, tokens).mean((1, 2)))


def train(net, device, dtype, compiled=False):
    net, generator, losses, compiles = copy.deepcopy(net).to(device, dtype), torch.Generator().manual_seed(1), [], []
    call, optimizer = (
        torch.compile(net, backend="tileweld") if compiled else net,
        torch.optim.SGD(net.parameters(), 0.1, 0.9),
    )
    for _ in range(6):
        x, labels = torch.randn(3, 4, 6, 5, generator=generator), torch.randint(5, (3,), generator=generator)
        optimizer.zero_grad()
        (loss := functional.cross_entropy(call(x.to(device, dtype)), labels.to(device))).backward()
        optimizer.step()
        losses.append(loss.item())
        compiles.append(torch.tileweld.stats()["compiles"])
    assert compiles[-1] == compiles[3]
    return losses, {name: x.cpu().float() for name, x in net.state_dict().items()}


@pytest.mark.parametrize("compiled", [False, True])
def test_losses_and_weights_follow_the_cpu(compiled):
    net = Net()
    got, want = train(net, "tileweld", torch.float32, compiled), train(net, "cpu", torch.float64)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
