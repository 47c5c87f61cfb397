"""A few steps of training follow the CPU's."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch._dynamo import convert_frame
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tileweld
from support.modules import error
from tileweld.torch.settings import counts

full = pytest.mark.full
DEVICE = "tileweld"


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
    assert compiles[-1] == compiles[2]
    return losses, {name: x.cpu().float() for name, x in net.state_dict().items()}


@pytest.mark.parametrize("compiled", [False, True])
def test_losses_and_weights_follow_the_cpu(compiled):
    net = Net()
    got, want = train(net, "tileweld", torch.float32, compiled), train(net, "cpu", torch.float64)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def small_network(dropout=0.0):
    return nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Dropout(dropout), nn.Linear(9, 3, bias=False))


def batch(step, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(5, width, generator=generator).to(device, dtype) for width in (7, 3)]


def on_cpu(net):
    return {name: x.cpu().double() for name, x in net.state_dict().items()}


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    "adam": (torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.0, 0.9)}),
    "amsgrad": (torch.optim.Adam, {"amsgrad": True, "maximize": True, "betas": (0.9, 0.5)}),
    "adamw": (torch.optim.AdamW, {"weight_decay": 0.1}),
}
FORMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
IN_CI = [("adamw", "foreach"), ("adamw", "fused"), ("momentum", "fused")]


@pytest.mark.parametrize(
    ("name", "form"),
    [pytest.param(*pair, marks=() if pair in IN_CI else full) for pair in itertools.product(OPTIMIZERS, FORMS)],
)
def test_an_optimizer_with_clipping_accumulation_and_a_schedule(name, form):
    """The learning rate first changes after the fourth step."""
    kind, options = OPTIMIZERS[name]

    def trained(device, dtype, **form):
        net, seen = copy.deepcopy(start).to(device, dtype), []
        optimizer = kind(net.parameters(), 0.05, **options, **form)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 5, 6], 0.6)
        for step in range(8):
            for x, y in (batch(2 * step + half, device, dtype) for half in range(2)):
                functional.mse_loss(net(x), y).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.8, foreach=form.get("foreach"))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            seen.append(counts.compiles)
        assert seen[-1] == seen[2]
        return on_cpu(net)

    start = small_network()
    got, want = trained(DEVICE, torch.float32, **FORMS[form]), trained("cpu", torch.float64, foreach=False)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@full
def test_a_new_learning_rate_compiles_nothing_with_a_closure():
    net, seen = small_network().to(DEVICE), []
    optimizer = torch.optim.SGD(net.parameters())
    for rate in (0.1, 0.1, 0.1, 0.05, 0.02):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step(lambda: net(batch(0, DEVICE)[0]).square().sum().backward())
        optimizer.zero_grad()
        seen.append(counts.compiles)
    assert seen[-1] == seen[2]


@pytest.mark.parametrize("form", ["fused", pytest.param("foreach", marks=full)])
def test_the_scaler_skips_the_steps_that_overflow(form):
    """A scale of 2²⁴ takes these gradients far beyond float16's range, and one of 2⁸ doesn't."""
    reference = small_network().double()
    net, scales = copy.deepcopy(reference).to(DEVICE, torch.float32), []
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1, **FORMS[form]) for each in (net, reference))
    scaler = torch.amp.GradScaler(DEVICE, 2.0**24, growth_factor=2.0**16, backoff_factor=2.0**-16, growth_interval=2)
    for step in range(6):
        x, y = batch(step, DEVICE)
        with torch.autocast(DEVICE, torch.float16):
            loss = functional.mse_loss(result := net(x), y)
        assert (result.dtype, loss.dtype) == (torch.float16, torch.float32)
        ours.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(ours)
        scaler.update()
        scales.append(math.log2(scaler.get_scale()))
        if step % 3:
            x, y = batch(step, "cpu", torch.float64)
            theirs.zero_grad()
            functional.mse_loss(reference(x), y).backward()
            theirs.step()
    assert scales == [8, 8, 24, 8, 8, 24]
    torch.testing.assert_close(on_cpu(net), on_cpu(reference), rtol=0, atol=2e-4)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, 3e38])
def test_the_scaler_finds_one_bad_number(bad):
    grads, found = [torch.randn(3), torch.randn(37, 11), torch.empty(0)], torch.zeros((), device=DEVICE)
    grads[1][29, 4] = bad
    ours = [x.to(DEVICE) for x in grads]
    torch._amp_foreach_non_finite_check_and_unscale_(ours, found, torch.tensor(0.25).to(DEVICE))
    assert found.item() == (not math.isfinite(bad))
    torch.testing.assert_close([x.cpu() for x in ours], [x / 4 for x in grads], equal_nan=True)


@pytest.mark.parametrize("form", ["fused", pytest.param("foreach", marks=full)])
def test_a_checkpoint_resumes(form, tmp_path):
    def fresh(device):
        net = small_network().to(device)
        return net, torch.optim.AdamW(net.parameters(), 0.05, weight_decay=0.1, **FORMS[form])

    def trained(net, optimizer, device, steps):
        for x, y in (batch(step, device) for step in steps):
            functional.mse_loss(net(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        return on_cpu(net)

    trained(*(pair := fresh(DEVICE)), DEVICE, range(3))
    torch.save([each.state_dict() for each in pair], tmp_path / "checkpoint.pt")
    want = trained(*pair, DEVICE, range(3, 6))
    for device, bound in ((DEVICE, 0), ("cpu", 1e-5)):
        for each, state in zip(pair := fresh(device), torch.load(tmp_path / "checkpoint.pt", device), strict=True):
            each.load_state_dict(state)
        torch.testing.assert_close(trained(*pair, device, range(3, 6)), want, rtol=0, atol=bound)


@full
def test_a_seed_gives_the_same_bits():
    def trained(seed):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Embedding(5, 7), small_network(dropout=0.3)).to(DEVICE)
        optimizer = torch.optim.AdamW(net.parameters(), 0.05)
        for _ in range(5):
            net(torch.randint(5, (301,), device=DEVICE)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return nn.utils.parameters_to_vector(net.parameters()).cpu()

    assert torch.equal(first := trained(1), trained(1))
    assert not torch.equal(first, trained(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_activations_repeats_their_dropout(reentrant):
    def block(x):
        y = functional.dropout(x.sin(), 0.4)
        return functional.scaled_dot_product_attention(y, y, y, y[..., :3] * 2, dropout_p=0.3)

    def results(function):
        torch.manual_seed(3)
        x = torch.randn(1, 2, 3, 4).to(DEVICE).requires_grad_()
        (y := function(x)).sum().backward()
        return y.cpu(), x.grad.cpu(), torch.tileweld.get_rng_state()

    torch.testing.assert_close(results(lambda x: checkpoint(block, x, use_reentrant=reentrant)), results(block))


@full
@pytest.mark.parametrize("reentrant", [False, True])
def test_compiled_recomputing_repeats_dropout(reentrant):
    def block(x):
        return functional.dropout(x * x, 0.4).sin()

    x = (torch.rand(9, 11) + 0.1).mul(0.8).to(DEVICE).requires_grad_()
    y = torch.compile(lambda x: checkpoint(block, x, use_reentrant=reentrant), backend=DEVICE)(x)
    y.sum().backward()
    kept, exact = y.cpu() != 0, x.detach().cpu().double()
    assert 0.4 < kept.double().mean() < 0.8
    assert error(x.grad.cpu(), kept * (exact**2 / 0.6).cos() * 2 * exact / 0.6) < 1e-5


def test_forking_the_generator():
    before = torch.tileweld.get_rng_state()
    with torch.random.fork_rng():
        torch.rand(3, device=DEVICE)
        assert not torch.equal(torch.tileweld.get_rng_state(), before)
    assert torch.equal(torch.tileweld.get_rng_state(), before)


def test_dynamo_traces_none_of_the_devices_code():
    def broken(x):
        y = x[x > 0]
        torch.tileweld.synchronize()
        return y.sum().item(), y.new_empty(2).zero_().cpu()

    x = torch.randn(7)
    assert torch.compile(broken, backend="eager")(x.to(DEVICE))[0] == pytest.approx(broken(x)[0])
    traced = {code.co_filename for weak in convert_frame.input_codes.seen if (code := weak())}
    assert __file__ in traced
    assert not [name for name in traced if name.startswith(tileweld.__path__[0])]


def test_a_loop_that_reads_nothing_keeps_few_of_its_inputs(buffers):
    data, total = torch.rand(2**22), torch.zeros((), device=DEVICE)
    for _ in range(30):
        total += data.to(DEVICE)[5]
    assert total.item() == pytest.approx(30 * data[5].item())
    assert buffers.peak < 12 * data.nbytes


@full
@pytest.mark.parametrize("update", ["foreach", "fused", "by hand"])
def test_memory_is_flat_over_500_steps(update, buffers):
    """No step reads a result."""
    net, marks = nn.Sequential(nn.Linear(7, 7), small_network(dropout=0.1)).to(DEVICE), {}
    optimizer = torch.optim.AdamW(net.parameters(), **FORMS.get(update, {}))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
    for step in range(500):
        x, y = batch(step, DEVICE)
        functional.mse_loss(net(x), y).backward()
        if update == "by hand":
            for each in net.parameters():
                each.data -= 0.01 * each.grad
        else:
            optimizer.step()
            schedule.step()
        net.zero_grad()
        marks[step] = buffers.peak, counts.compiles
    assert marks[499] == marks[50]
    assert marks[499][1] == marks[2][1]


def test_a_hook_may_raise():
    x = torch.randn(3).to(DEVICE).requires_grad_()
    (y := x.sin()).register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    x.sin().sum().backward()
    assert error(x.grad.cpu(), x.detach().cpu().double().cos()) < 1e-5


@full
def test_autocast_leaves_the_pieces_of_an_operator_alone():
    x, weights = torch.randn(2, 3, 9, 7), torch.randn(2, 3, 4, 3)

    def gradient(device, dtype):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = functional.avg_pool2d(own := x.to(device, dtype).requires_grad_(), 3, 2)
            return torch.autograd.grad(y, own, weights.to(y))[0].cpu()

    assert error(gradient(DEVICE, torch.float32), gradient("cpu", torch.float64)) < 1e-6


@full
@pytest.mark.parametrize(
    ("taps", "stride", "padding"),
    [(1, 2, 0), (1, 2, 1), (3, 2, 1), (7, 2, 3), (2, 3, 0), ((3, 1), (2, 3), (0, 0))],
    ids=str,
)
@pytest.mark.parametrize(("groups", "compiled"), [(1, False), (2, False), (1, True)])
def test_strided_convolutions(taps, stride, padding, groups, compiled):
    layer = nn.Conv2d(4, 6, taps, stride, padding, groups=groups)

    def gradients(x, device, dtype):
        layer.to(device, dtype)
        y = (torch.compile(layer) if compiled and device == DEVICE else layer)(
            own := x.to(device, dtype).requires_grad_()
        )
        return [each.cpu() for each in torch.autograd.grad(y.sin().sum(), [own, *layer.parameters()])]

    for x in (torch.randn(2, 4, 10, 13), torch.randn(3, 4, 11, 8)):
        assert error(gradients(x, DEVICE, torch.float32), gradients(x, "cpu", torch.float64)) < 1e-5
