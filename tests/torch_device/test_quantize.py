"""Packed weights are float parameters to PyTorch. Each model is held to a CPU copy with the same rounded weights."""

import copy
import gc

import diffusers
import peft
import pytest
import torch
from torch import nn

import tileweld as tw
from support.modules import error
from support.small_decoders import built
from tileweld.torch import quantize

full = pytest.mark.full
#: Of normal weights: the relative error, and the bits that each takes.
ERRORS, BITS = {4: 0.08, 8: 0.006}, {4: 4.5, 8: 8.5}


def on_cpu(model):
    return copy.deepcopy(model).cpu()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scale", [1e-4, 0.02, 300])
def test_its_weights_are_near_and_small(bits, scale):
    layer = nn.Linear(1001, 77, bias=False)
    before, want = torch.tileweld.memory_allocated(), nn.init.normal_(layer.weight, 0, scale).detach().clone()
    assert quantize(layer, bits) is layer
    assert torch.tileweld.memory_allocated() - before < 1.01 * want.numel() * BITS[bits] / 8
    assert error(layer.weight.cpu(), want) < ERRORS[bits]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [100, 576, 512])
def test_a_row_is_unharmed_by_a_larger_neighbour(bits, width):
    layer = nn.Linear(width, 60)
    want = nn.init.normal_(layer.weight).detach().mul_(torch.tensor([1, 1e-3, 0]).repeat(20)[:, None]).clone()
    got = quantize(layer, bits).weight.cpu()
    assert error(got[0::3], want[0::3]) < ERRORS[bits] and error(got[1::3], want[1::3]) < ERRORS[bits]
    assert not got[2::3].any()


def test_the_largest_float16_stays_finite():
    layer = nn.Linear(256, 2).half()
    layer.weight.detach()[:, :2] = torch.tensor([65504, -65504])
    assert quantize(layer).weight.isfinite().all()


@pytest.mark.parametrize("value", [0, 1e-9, 1e9, torch.inf, torch.nan])
def test_weights_beyond_its_scales_stay_as_they_are(value):
    layer = nn.Linear(32, 3)
    want = layer.weight.detach().mul_(value).clone()
    torch.testing.assert_close(quantize(layer).weight.cpu(), want, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_a_packed_parameter_is_a_tensor_like_any_other():
    layer, x = quantize(nn.Linear(50, 21).to("tileweld")), torch.randn(3, 50)
    weights, size = layer.weight.cpu(), torch.tileweld.memory_allocated()
    assert error(layer(x.to("tileweld")).cpu(), x.double() @ weights.double().T + layer.bias.cpu()) < 1e-6
    assert torch.equal(layer.weight[5:9, ::3].T.contiguous().cpu(), weights[5:9, ::3].T)
    assert torch.equal(layer.weight.view(torch.int32).clone().cpu(), weights.view(torch.int32))
    layer = quantize(layer)
    weights, size = layer.weight.cpu(), torch.tileweld.memory_allocated()
    assert torch.equal(layer.half().weight.cpu(), weights.half())
    assert torch.tileweld.memory_allocated() <= size
    layer.weight[2] = 7
    assert torch.equal(layer.weight.cpu(), weights.half().index_fill(0, torch.tensor(2), 7))


@pytest.mark.parametrize(
    ("name", "bits", "compiles"),
    [
        ("qwen3_moe", 4, False),
        pytest.param("qwen3_moe", 8, True, marks=full),
        pytest.param("gpt_oss", 4, True, marks=full),
        pytest.param("gpt_oss", 8, False, marks=full),
        pytest.param("gpt2", 4, False, marks=full),
        pytest.param("gpt2", 4, True, marks=full),
    ],
)
@torch.no_grad()
def test_a_language_model(name, bits, compiles):
    model, before = built(name, num_hidden_layers=1), torch.tileweld.memory_allocated()
    dense = sum(
        x.nbytes for key, x in model.named_parameters() if x.ndim > 1 and "embed" not in key and "wpe" not in key
    )
    rest = sum(x.nbytes for x in model.parameters()) - dense
    quantize(model, bits)
    size = torch.tileweld.memory_allocated()
    assert size - before < rest + dense * 0.3
    call = torch.compile(model) if compiles else model
    for length in (1, 14):
        tokens = torch.randint(3, 211, (2, length))
        assert error(call(tokens.to("tileweld")).logits.cpu(), on_cpu(model)(tokens).logits) < 1e-5
    gc.collect()  # The exceptions that Dynamo traces form cycles, which keep the frames of the call that compiled.
    assert torch.tileweld.memory_allocated() <= size


@full
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_diffusion_model(dtype):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "num_layers": 1, "sample_size": 8}
    model = quantize(diffusers.DiTTransformer2DModel(**sizes).eval().to(dtype))
    given = torch.randn(2, 4, 8, 8, dtype=dtype), torch.tensor([3, 9]), torch.tensor([1, 5])
    want = on_cpu(model).float()(given[0].float(), *given[1:]).sample
    assert error(model(*(x.to("tileweld") for x in given)).sample.cpu(), want) < 20 * torch.finfo(dtype).eps


def adapter(model, folder=None):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    if folder:
        model.save_pretrained(folder)
    return model


@torch.no_grad()
def test_switching_adapters_uploads_only_the_adapter(tmp_path):
    base, tokens = quantize(built("llama", num_hidden_layers=1)), torch.randint(3, 211, (1, 6))
    wanted = {name: adapter(on_cpu(base), tmp_path / name)(tokens).logits for name in ("first", "second")}
    model, tokens = peft.PeftModel.from_pretrained(base, tmp_path / "first", "first"), tokens.to("tileweld")
    assert error(model(tokens).logits.cpu(), wanted["first"]) < 1e-5
    before = torch.tileweld.stats()
    model.load_adapter(tmp_path / "second", "second")
    model.set_adapter("second")
    assert error(model(tokens).logits.cpu(), wanted["second"]) < 1e-5
    own = sum(x.nbytes for name, x in model.named_parameters() if "second" in name)
    assert torch.tileweld.stats()["bytes_to_device"] - before["bytes_to_device"] < 2 * own + 1024


@full
@pytest.mark.parametrize("compiles", [False, True])
def test_an_adapter_trains_on_packed_weights(compiles):
    model, batches = quantize(adapter(built("llama"))), torch.randint(3, 211, (5, 2, 9))

    def losses(model, device):
        call = torch.compile(model) if compiles and device != "cpu" else model
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1)
        for tokens in batches.to(device):
            (loss := call(tokens, labels=tokens).loss).backward()
            optimizer.step(), optimizer.zero_grad()
            yield loss.item()

    want, size = [*losses(on_cpu(model), "cpu")], torch.tileweld.memory_allocated()
    assert [*losses(model, "tileweld")] == pytest.approx(want, 1e-4)
    gc.collect()
    assert torch.tileweld.memory_allocated() <= size


def test_bad_arguments_are_refused():
    for arguments, message in (((nn.Linear(2, 2), 3), "4 or 8"), (("model",), "nn.Module")):
        with pytest.raises(tw.TileweldError, match=message):
            quantize(*arguments)
    with pytest.raises(tw.TileweldError, match="meta device"):
        quantize(nn.Linear(2, 2, device="meta"))
