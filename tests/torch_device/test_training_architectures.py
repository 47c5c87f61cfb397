"""Twenty steps of training on the device follow the CPU's. Nothing may fall back."""

import copy

import pytest
import torch

from support.training import ARCHITECTURES

pytestmark = pytest.mark.full


def losses(model, loss_of, batches, device, compiled=False, autocast=None):
    model, found, compiles = copy.deepcopy(model).to(device).train(), [], []
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    scaler = torch.amp.GradScaler(device, 2.0**10, enabled=autocast == torch.float16)
    call = torch.compile(model, backend="tileweld") if compiled else model
    for step in range(20):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_of(call, **{name: x.to(device) for name, x in batches[step % len(batches)].items()})
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        found.append(loss.item())
        compiles.append(torch.tileweld.stats()["compiles"])
    assert compiles[-1] == compiles[2], compiles
    return torch.tensor(found)


def check(name, bound, **options):
    make, loss_of, batch = ARCHITECTURES[name]
    given = make(), loss_of, [batch() for _ in range(4)]
    got, want = losses(*given, "tileweld", **options), losses(*given, "cpu")
    assert want[-4:].mean() < 0.97 * want[:4].mean(), "It must learn, for its losses to say anything of its gradients"
    torch.testing.assert_close(got, want, rtol=0, atol=bound)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_in_float32(name):
    check(name, 1e-3)


@pytest.mark.parametrize("name", ["resnet", "vit", "llama", "t5"])
def test_compiled(name):
    check(name, 1e-3, compiled=True)


@pytest.mark.parametrize(
    ("name", "dtype", "compiled"),
    [("resnet", torch.float16, False), ("gpt2", torch.float16, True), ("llama", torch.bfloat16, False)],
    ids=str,
)
def test_in_mixed_precision(name, dtype, compiled):
    check(name, 2e-2, autocast=dtype, compiled=compiled)
