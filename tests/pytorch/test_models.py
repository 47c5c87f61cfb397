"""Published models, unmodified, through torch.compile with no fallback."""

import pytest
import torch
import torchvision
import transformers as hf

from support.modules import calibrated, compiled, error, in_float64

full = pytest.mark.full
SMALL = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    "name", ["resnet18", *(pytest.param(name, marks=full) for name in ("resnet50", "efficientnet_b0", "swin_t"))]
)
def test_torchvision(name):
    images = torch.randn(4, 3, 64, 64)
    module = calibrated(torchvision.models.get_model(name), images)
    assert error(compiled(module)(images[:2]), in_float64(module, images[:2])) < 1e-4


@pytest.mark.parametrize("sizes", [SMALL, pytest.param({}, marks=full)], ids=["small", "base"])
def test_bert_with_padding_and_changing_lengths(sizes):
    module = hf.BertModel(hf.BertConfig(**sizes)).eval()
    fast = compiled(module)
    for length in (9, 14, 11):
        tokens, mask = torch.randint(1000, (2, length)), (torch.arange(length) < torch.tensor([[length], [5]])).long()
        assert error(fast(tokens, mask), in_float64(module, tokens, mask)) < 1e-5


@pytest.mark.parametrize("sizes", [SMALL, pytest.param({}, marks=full)], ids=["small", "base"])
def test_vit(sizes):
    module, images = hf.ViTModel(hf.ViTConfig(image_size=48, **sizes)).eval(), torch.randn(2, 3, 48, 48)
    assert error(compiled(module)(images), in_float64(module, images)) < 1e-5


def check_generation(module, prompt):
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(prompt), "return_dict_in_generate": True, "output_logits": True}
    want = module.generate(prompt, **options)
    module.forward = compiled(module.forward)
    got = module.generate(prompt, **options)
    assert torch.equal(got.sequences, want.sequences) and error(got.logits, want.logits) < 1e-4


def test_generate():
    config = hf.LlamaConfig(**SMALL, num_key_value_heads=2, vocab_size=300, initializer_range=0.2)
    check_generation(hf.LlamaForCausalLM(config).eval(), torch.randint(300, (1, 7)))


@full
def test_smollm2_generates():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = hf.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    check_generation(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt)
