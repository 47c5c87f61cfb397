"""Chunks, writes in place, hoisted arithmetic and late stops must give what the plain way gives."""

import contextlib
import copy
import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from tileweld.errors import DeviceError
from tileweld.graph.tensor import LENGTHS
from tileweld.runtime.launcher import Launcher
from tileweld.torch.record import record
from tileweld.torch.storage import cell_of

DEVICE = "tileweld"


@pytest.fixture
def runs(monkeypatch):
    seen, on_device = [], Launcher.on_device
    monkeypatch.setattr(Launcher, "on_device", lambda self, given: seen.append(self) or on_device(self, given))
    return seen


def compiles():
    return torch.tileweld.stats()["compiles"]


def buffer_of(x):
    torch.tileweld.synchronize()
    return id(cell_of(x).value.data._block)


def close(got, want):
    assert_close(got, want, check_device=False, check_dtype=False, rtol=1e-4, atol=1e-5)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@torch.no_grad()
def test_a_deep_model_starts_before_it_is_recorded_and_its_layers_compile_once(runs):
    model = nn.Sequential(*(Residual(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)) for _ in range(31)))
    ours, before = copy.deepcopy(model).to(DEVICE), compiles()
    for rows in (3, 3, 4, 9, 3):
        runs.clear()
        got = ours((x := torch.randn(rows, 5)).to(DEVICE))
        assert len(runs) == 6 and len(record.entries) < 10
        close(got, model.double()(x.double()))
    assert compiles() - before <= 8


@torch.no_grad()
def test_images_between_chunks_show_their_channels_first():
    model = nn.Sequential(*(Residual(nn.Conv2d(3, 3, 3, padding=1), nn.Tanh()) for _ in range(12)))
    x = torch.randn(2, 3, 127, 131)
    got, want = copy.deepcopy(model).to(DEVICE)(x.to(DEVICE)), model.double()(x.double())
    close(got, want)
    assert got.is_contiguous()
    for y in (got, want):
        y[1, :, 5:9] = 2
        y.relu_()
    close(got.flatten()[7::11], want.flatten()[7::11])
    close(got.view(torch.int32).view(torch.float32), want)


WRITES = {
    "one index": lambda x, new, index: x.index_copy_(1, index[:1], new[:, :1]),
    "equal indices": lambda x, new, index: x.index_copy_(1, index, new),
    "brackets": lambda x, new, index: x.__setitem__((slice(None), index[1:] - 9), new[:, 1:]),
    "a slice": lambda x, new, index: x[:, 2:5].copy_(new),
    "a row": lambda x, new, index: x[:, 4].copy_(new[:, 0]),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "kind, dtype", [*((kind, torch.float32) for kind in WRITES), ("equal indices", torch.bfloat16)], ids=str
)
def test_a_write_is_in_place_unless_a_copy_shares_the_old_contents(kind, dtype, is_compiled):
    def step(x, new, index):
        WRITES[kind](x, new, index)
        return x.float().sum(1)

    want = torch.randn(2, 9, 5).to(dtype)
    got, ours = want.to(DEVICE), torch.compile(step, backend=DEVICE) if is_compiled else step
    for turn, places in enumerate(([3, 8, 3], [0, 1, 7], [6, 2, 6])):
        given = torch.randn(2, 3, 5).to(dtype), torch.tensor(places)
        kept = (got.clone(), want.clone()) if turn == 1 else (None, None)
        before, version = buffer_of(got), got._version
        close(ours(got, *(x.to(DEVICE) for x in given)), step(want, *given))
        assert (buffer_of(got) == before) == (turn != 1)
        assert got._version > version
        assert_close((got, kept[0]), (want, kept[1]), check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_old_contents_stay_for_whatever_still_reads_them(is_compiled):
    def step(x, new, index):
        before = x * 2
        x.index_copy_(0, index, new)
        return before + x, x[1]

    given = torch.randn(6, 3), torch.randn(2, 3), torch.tensor([4, 1])
    ours = [x.to(DEVICE) for x in given]
    close(((torch.compile(step, backend=DEVICE) if is_compiled else step)(*ours), ours), (step(*given), given))


def test_an_index_out_of_range_is_an_error_in_place_too():
    x = torch.zeros(6, 3).to(DEVICE)
    x.index_copy_(0, torch.tensor([1, 6]).to(DEVICE), torch.ones(2, 3).to(DEVICE))
    with pytest.raises(IndexError, match="out of range"):
        x.cpu()


@torch.no_grad()
def test_hoisted_arithmetic_follows_its_weights(runs):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU()).eval()
    ours, x = copy.deepcopy(model).to(DEVICE), torch.randn(2, 3, 6, 7)
    compiled, model = torch.compile(ours, backend=DEVICE), model.double()
    for name in ("running_var", "weight", "running_mean"):
        new = torch.rand(5) + 0.5
        getattr(model[1], name).copy_(new)
        getattr(ours[1], name).data.copy_(new)
        for _ in range(2):
            runs.clear()
            close(compiled(x.to(DEVICE)), model(x.double()))
        assert len(runs) == 1


@pytest.mark.full
def test_a_compiled_model_stops_at_the_same_token():
    class Streamer(list):
        put, end = lambda self, tokens: self.extend(tokens.flatten().tolist()), lambda self: None

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=97, initializer_range=0.5))
    ours, prompt = copy.deepcopy(model).to(DEVICE), torch.randint(3, 97, (1, 5))
    ours.forward = torch.compile(ours.forward, backend=DEVICE)
    options = {"max_new_tokens": 14, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    free = model.generate(prompt, eos_token_id=None, **options)[0].tolist()
    for end in (None, free[-3], free[5]):
        want = model.generate(prompt, eos_token_id=end, **options)[0].tolist()
        got = ours.generate(prompt.to(DEVICE), eos_token_id=end, streamer=(streamed := Streamer()), **options)
        assert got[0].tolist() == streamed == want


@torch.no_grad()
def test_levels_of_other_sizes_and_models_of_other_widths_get_kernels_for_exactly_those(runs):
    for width in (3, 5):
        level = [*(nn.Conv1d(width, width, 1) for _ in range(10)), nn.AvgPool1d(2)]
        model = nn.Sequential(*(layer for _ in range(4) for layer in copy.deepcopy(level)))
        x = torch.randn(2, width, 48)
        close(copy.deepcopy(model).to(DEVICE)(x.to(DEVICE)), model.double()(x.double()))
    chunks = [run.executable for run in runs if len(run.executable.dispatches) > 5]
    assert len(chunks) >= 6 and all(port.name != LENGTHS for chunk in chunks for port in chunk.inputs)


def trained(form):
    """A step, and the parameters, for the CPU in float64 and for the device."""
    first, x = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 5)), torch.randn(4, 2, 3, 3)
    for device, dtype in (("cpu", torch.float64), (DEVICE, torch.float32)):
        model, given = copy.deepcopy(first).to(device, dtype), x.to(device, dtype)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, **{form: True})

        def step(model=model, given=given, optimizer=optimizer):
            optimizer.zero_grad()
            model(given).sin().sum().backward()
            optimizer.step()

        yield step, [*model.parameters()]


@pytest.mark.parametrize("form", ["fused", "foreach"])
def test_an_update_is_in_place_and_spares_a_snapshot(form):
    (peer, want), (step, got) = trained(form)
    for _ in range(3):
        peer(), step()
    before = [*map(buffer_of, got)]
    peer(), step()
    assert [*map(buffer_of, got)] == before
    snapshots = [[x.detach().clone() for x in each] for each in (got, want)]
    peer(), step()
    close((got, snapshots[0]), (want, snapshots[1]))


@pytest.mark.parametrize("fault", ["Ctrl-C", "the driver"])
def test_an_update_in_place_never_runs_twice(fault, monkeypatch, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    (peer, want), (step, got) = trained("fused")
    on_device = Launcher.on_device

    def failing(launcher, given):
        outputs = on_device(launcher, given)
        if launcher.appends and fault == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        elif launcher.appends:
            raise DeviceError("out of memory")
        return outputs

    for _ in range(3):
        peer(), step()
    peer()
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Launcher, "on_device", failing)
        step()
        assert fault != "Ctrl-C"
    if fault == "Ctrl-C":
        close(got, want)
    else:
        with pytest.raises(DeviceError, match="halfway"):
            got[0].cpu()


def test_threads_that_share_a_model_compile_nothing_new():
    model = nn.Sequential(*(Residual(nn.Linear(6, 6), nn.GELU()) for _ in range(25))).requires_grad_(False)
    ours, inputs = copy.deepcopy(model).to(DEVICE), torch.randn(12, 4, 6)
    ours(inputs[0].to(DEVICE)).cpu()
    before = compiles()
    with ThreadPoolExecutor(3) as pool:
        got = [*pool.map(lambda x: ours(x.to(DEVICE)).cpu(), inputs)]
    close(torch.stack(got), model.double()(inputs.double()))
    assert compiles() - before <= 4  # A busy machine may stall a thread for so long that its turn ends.


def test_a_scheduler_reads_its_timesteps_with_no_run(runs):
    table, timesteps = torch.rand(1000), torch.tensor([981, 0, 961, 0, 1, 0])[::2]
    for got, want in zip(timesteps.to(DEVICE), timesteps, strict=True):
        for count in (lambda t: t, lambda t: (t - 20) % 7 * t, lambda t: t - 20 >= 0, lambda t: -t // 3):
            assert repr(count(got).item()) == repr(count(want).item())
        assert table[got - 20] == table[want - 20]
    assert not runs


def test_integers_from_the_host_follow_later_writes():
    source = torch.tensor([5, 2**40, -3])
    for x in (source.to(DEVICE), source.clone()):
        source[0] += 1
        seen = [x[0].item()]
        x[1:].add_(1)
        seen += [x[1].item(), x.view(torch.int32)[3].item(), torch._neg_view(x)[2].item()]
        total = x[2].clone()
        for _ in range(7):
            total += 2
            seen.append(total.item())
        assert seen == [5, 2**40 + 1, 256, 2, *range(0, 14, 2)]


@torch.no_grad()
def test_a_compiled_model_follows_its_weights_after_calls_that_shared_them():
    models = [nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 4)) for _ in range(2)]
    ours = [copy.deepcopy(model).to(DEVICE) for model in models]
    compiled = torch.compile(lambda model, ids: model(ids % 9), backend=DEVICE)

    def calls_agree(which, most=9):
        for ids in torch.randint(most, (4, 3)):
            close(compiled(ours[which], ids.to(DEVICE)), models[which](ids % 9))

    for which, most in ((0, 9), (1, 9), (1, 2**40), (0, 9)):
        calls_agree(which, most)
    for model in (models[0], ours[0]):
        model[1].bias[1:3] += 1
    calls_agree(0)
    for model, other in (models, ours):
        model[1].weight.data = other[1].weight.data
    calls_agree(0)
    torch.tileweld.empty_cache()
    calls_agree(0)
    blocks = [weakref.ref(cell_of(x).value.data._block) for model in ours for x in model.parameters()]
    del model, other
    ours.clear()
    gc.collect()
    torch.tileweld.empty_cache()
    assert not any(block() for block in blocks)


@torch.no_grad()
def test_a_compiled_convolution_follows_filters_that_another_call_packs():
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 6, 5)
    ours = copy.deepcopy(model).to(DEVICE)
    compiled = torch.compile(ours, backend=DEVICE)
    compiled(x.to(DEVICE))
    ours.load_state_dict((model := nn.Conv2d(3, 4, 3)).state_dict())
    for call in (compiled, compiled, compiled, ours, compiled, compiled):
        close(call(x.to(DEVICE)), model(x))


@torch.no_grad()
def test_a_counter_that_is_read_between_calls_still_shows_where_a_model_ends(runs):
    model = nn.Sequential(*(Residual(nn.Linear(9, 9), nn.Tanh()) for _ in range(23)))
    ours, want = copy.deepcopy(model).to(DEVICE), torch.randn(2, 9)
    got, steps = want.to(DEVICE), torch.arange(3).to(DEVICE)
    for step, between in zip(steps, (torch.sin, torch.cos, torch.atan), strict=True):
        got, want = between(ours(got)), between(model.double()(want.double()))
        assert step + 1 > 0
    close(got, want)
    assert [len(run.executable.dispatches) for run in runs] == [10, 10, 3, 1] * 3
