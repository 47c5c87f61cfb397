"""Small copies of today's language models generate what they do on the CPU, and their experts stay on the device."""

import copy

import pytest
import torch
import transformers as hf

from support.modules import error
from support.small_decoders import MODELS, built

full = pytest.mark.full


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "gpt_oss" else full) for name in MODELS])
@torch.no_grad()
def test_a_padded_batch_gives_the_same_tokens_past_its_window(name):
    model, tokens = built(name), torch.randint(3, 211, (3, 9))
    mask = torch.arange(9) >= torch.tensor([[0], [4], [7]])
    options = {"max_new_tokens": 7, "min_new_tokens": 7, "do_sample": False}
    got, want = (
        copy.deepcopy(model).to(device).generate((tokens * mask).to(device), attention_mask=mask.to(device), **options)
        for device in ("tileweld", "cpu")
    )
    assert got.tolist() == want.tolist()


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        ("grouped_mm", torch.float32),
        pytest.param("grouped_mm", torch.bfloat16, marks=full),
        pytest.param("batched_mm", torch.float32, marks=full),
    ],
)
@torch.no_grad()
def test_a_layer_of_experts_compiles_whole(implementation, dtype):
    layer = built("qwen3_moe", experts_implementation=implementation).model.layers[0].mlp.experts.to(dtype)
    exact, compiled = copy.deepcopy(layer).double(), torch.compile(layer.to("tileweld"), fullgraph=True)
    exact.config._experts_implementation = "eager"
    for count in (2, 5, 21, 150):
        x, (shares, chosen) = torch.randn(count, 64, dtype=dtype), torch.rand(count, 4, dtype=dtype).topk(2)
        given = [each.to("tileweld") for each in (x, chosen, shares)]
        before = torch.tileweld.stats()["bytes_to_host"]
        y = compiled(*given)
        assert torch.tileweld.stats()["bytes_to_host"] == before
        assert error(y.cpu(), exact(x.double(), chosen, shares.double())) < 100 * torch.finfo(dtype).eps ** 1.25 + 1e-6


@pytest.mark.parametrize("count", [3, 40, pytest.param(300, marks=full)])
def test_grouped_products_read_no_expert_that_has_no_rows(count):
    x, experts, choices = torch.randn(count, 20), torch.randn(4, 20, 13), torch.randint(2, (count,)).sort()[0] * 2
    experts[1::2] = torch.nan
    ends = choices.bincount(minlength=4).cumsum(0).int()
    y = torch._grouped_mm(x.to("tileweld"), experts.to("tileweld"), ends.to("tileweld"))
    assert error(y.cpu(), torch.einsum("rk,rkn->rn", x.double(), experts[choices].double())) < 1e-6


@full
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_mixture_has_the_cpus_gradients(name):
    model, tokens = built(name, experts_implementation="grouped_mm").train(), torch.randint(3, 211, (3, 9))
    ours = copy.deepcopy(model).to("tileweld")
    model.config._experts_implementation = "eager"
    for each, given in ((model, tokens), (ours, tokens.to("tileweld"))):
        each(given, labels=given).loss.backward()
    for got, want in zip(ours.parameters(), model.parameters(), strict=True):
        assert error(got.grad.cpu(), want.grad) < 1e-4


@full
@torch.no_grad()
def test_a_mixture_stops_compiling():
    model, compiles = built("qwen3_moe").to("tileweld"), []
    for length in (30, 25, 19, 28, 22, 31):
        tokens = torch.randint(3, 211, (1, length), device="tileweld")
        model.generate(tokens, generation_config=hf.GenerationConfig(max_new_tokens=4, min_new_tokens=4))
        compiles.append(torch.tileweld.stats()["compiles"])
    assert compiles[-1] == compiles[2]
