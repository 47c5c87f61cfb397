"""GGUF files, against the models that they were written from, and against the same files unpacked by `transformers`."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers as hf

import tileweld as tw
from support import gguf_files
from support.modules import error
from support.small_decoders import built
from tileweld.torch import load_gguf

full = pytest.mark.full
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def logits(model, length=12):
    tokens = torch.randint(3, 211, (2, length), generator=torch.Generator().manual_seed(length))
    return model(tokens.to(model.device)).logits.cpu()


def unpacked(path):
    options = {"gguf_file": path.name, "dtype": torch.float32, "device_map": "cpu"}
    return hf.AutoModelForCausalLM.from_pretrained(path.parent, **options)


def assert_same_weights(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("name", "format"), [("llama", "Q4_0"), ("qwen3_moe", "Q5_1"), ("gpt2", "Q8_0")])
def test_the_weights_are_those_that_transformers_unpacks(name, format, tmp_path):
    sizes = {"hidden_size": 32, "head_dim": 32, "moe_intermediate_size": 768} if name == "qwen3_moe" else {}
    path, before = (
        gguf_files.write(tmp_path / "m.gguf", built(name, **sizes), format),
        torch.tileweld.memory_allocated(),
    )
    model = load_gguf(path)
    assert torch.tileweld.memory_allocated() - before < 1.15 * path.stat().st_size
    assert_same_weights(model, unpacked(path))


def test_the_weights_of_a_hybrid_whose_heads_are_reordered(tmp_path):
    path = gguf_files.write(tmp_path / "m.gguf", built("qwen3_5_text"), "Q8_0")
    before, model = torch.tileweld.memory_allocated(), load_gguf(path)
    unpacked_bytes = 3 * model.model.layers[0].linear_attn.out_proj.weight.nbytes
    assert torch.tileweld.memory_allocated() - before < path.stat().st_size + unpacked_bytes
    assert_same_weights(model, unpacked(path))


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
LINEAR = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}


@full
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 32}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("gemma3_text", {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 1e4}}}),
        ("phi3", {}),
        ("gpt_oss", {}),
        ("gpt2", {}),
    ],
)
def test_a_file_in_float32_is_its_model(name, changes, tmp_path):
    model = built(name, **changes)
    assert error(logits(load_gguf(gguf_files.write(tmp_path / "m.gguf", model))), logits(model)) < 1e-5


@full
@pytest.mark.parametrize("name", ["gpt_oss", "gemma3_text", "qwen3_moe"])
def test_it_means_by_a_file_what_llama_cpp_does(name, tmp_path):
    tokenizer, text = hf.AutoTokenizer.from_pretrained(SMOL), "The quick brown fox jumps over the lazy dog, and runs"
    changes = {"rope_parameters": {"full_attention": LINEAR}} if name == "gemma3_text" else {}
    model = built(name, vocab_size=len(tokenizer), head_dim=32, **changes)
    path = gguf_files.write(tmp_path / "m.gguf", model, tokenizer=tokenizer)
    options = ["--save-logits", "--logits-output-dir", tmp_path, "-c", "256"]
    subprocess.run(["llama-debug", "-m", path, "-p", text, *options], check=True, capture_output=True)
    got = load_gguf(path)(tokenizer(text, return_tensors="pt")["input_ids"].to("tileweld")).logits[0, -1]
    # Its cache is float16.
    assert error(got.cpu(), torch.from_numpy(np.fromfile(tmp_path / "llamacpp-m.bin", np.float32))) < 5e-3


@pytest.mark.parametrize(
    ("name", "rope", "keys"),
    [
        ("llama", LINEAR, {"rope.scaling.type": None}),
        ("llama", LINEAR, {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 8.0}),
        ("gemma3_text", {"sliding_attention": {"rope_theta": 100.0}}, {"rope.freq_base_swa": 100.0}),
    ],
)
def test_other_spellings_of_the_rotary_settings(name, rope, keys, tmp_path):
    model = built(name, rope_parameters=dict(rope))
    got = load_gguf(gguf_files.write(tmp_path / "m.gguf", model, keys=keys))
    torch.testing.assert_close(*(dict(each.named_buffers()) for each in (got, model)), check_device=False)


def test_llama_3s_frequencies_are_scaled(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = built("llama", rope_parameters=rope | {"original_max_position_embeddings": 64})
    divisors = 1e4 ** -(np.arange(4, dtype=np.float32) / 4) / model.model.rotary_emb.inv_freq.numpy()
    path = gguf_files.write(tmp_path / "m.gguf", model, extra=[("rope_freqs.weight", divisors)])
    torch.testing.assert_close(load_gguf(path).model.rotary_emb.inv_freq.cpu(), model.model.rotary_emb.inv_freq)


def test_transposed_and_interleaved_experts_stay_packed(tmp_path):
    model, before = built("gpt_oss"), torch.tileweld.memory_allocated()
    got = load_gguf(path := gguf_files.write(tmp_path / "m.gguf", model, "MXFP4"))
    assert torch.tileweld.memory_allocated() - before < 1.15 * path.stat().st_size
    weights, kind = model.model.layers[1].mlp.experts.gate_up_proj.detach().mT, gguf.GGMLQuantizationType.MXFP4
    want = gguf.dequantize(gguf.quantize(weights.contiguous().numpy(), kind), kind)
    np.testing.assert_array_equal(got.model.layers[1].mlp.experts.gate_up_proj.cpu().mT, want)


def test_any_part_of_a_split_file_gives_the_whole(tmp_path):
    model = built("llama")
    whole = gguf_files.write(tmp_path / "whole.gguf", model, "Q8_0")
    gguf_files.write(tmp_path / "m.gguf", model, "Q8_0", split_max_tensors=8)
    assert_same_weights(load_gguf(tmp_path / "m-00002-of-00003.gguf"), unpacked(whole))
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(tw.ModelError, match=r"m-00003-of-00003\.gguf: No such file"):
        load_gguf(tmp_path / "m-00001-of-00003.gguf")


def test_bad_files_get_one_line(tmp_path):
    path, model = tmp_path / "m.gguf", built("llama", hidden_size=256)
    whole = gguf_files.write(path, model, "Q8_0").read_bytes()
    cases = [(whole[:end], "truncated") for end in (4, 30, 700, len(whole) // 2, len(whole) - 40)]
    cases += [(b"", "not a GGUF"), (b"<html>", "not a GGUF"), (whole.replace(b"llama", b"llamb"), "'llamb'")]
    cases += [(gguf_files.write(path, model, "TQ2_0").read_bytes(), "weights in TQ2_0")]
    cases += [(whole.replace(b"blk.1.ffn_up.", b"blk.1.ffn_ub."), "nothing that transformers takes for .*up_proj")]
    extra = [("blk.0.attn_q.bias", np.ones(32, np.float32))]
    cases += [(gguf_files.write(path, model, extra=extra).read_bytes(), "has no place")]
    for key, value in (("rope.scaling.attn_factor", 2.0), ("attention.head_count", 0), ("block_count", 1.5)):
        cases += [(gguf_files.write(path, model, keys={key: value}).read_bytes(), "can't read")]
    for contents, message in cases:
        path.write_bytes(contents)
        with pytest.raises(tw.ModelError, match=message) as caught:
            load_gguf(path)
        assert "\n" not in str(caught.value)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(SMOL), hf.AutoTokenizer.from_pretrained(SMOL)
    path = gguf_files.write(tmp_path_factory.mktemp("smol") / "F16.gguf", model, "F16", tokenizer)
    for format in ("Q8_0", "Q4_K_M"):
        subprocess.run(["llama-quantize", path, path.with_stem(format), format], check=True, capture_output=True)
    return path.with_stem


@full
@pytest.mark.parametrize("format", ["Q8_0", "Q4_K_M"])
def test_a_published_model_as_llama_cpp_quantizes_it(smol, format):
    before = torch.tileweld.memory_allocated()
    model = load_gguf(smol(format))
    assert torch.tileweld.memory_allocated() - before < smol(format).stat().st_size
    assert error(logits(model), logits(unpacked(smol(format)))) < 1e-4


def chat(*arguments, text=""):
    command = [sys.executable, "-m", "tileweld", "chat", *arguments, "--tokens", "12"]
    environment = {"TILEWELD_BACKEND": "vulkan-direct"} | dict(os.environ)
    return subprocess.run(command, input=text, capture_output=True, text=True, env=environment)


@full
@pytest.mark.parametrize(("model", "options"), [("Q4_K_M", []), (SMOL, ["--bits", "8"])])
def test_chatting(smol, model, options):
    turns = "What is the capital of France?\n\nAnd what is that of Italy?\n"
    done = chat(model if model == SMOL else smol(model), *options, text=turns)
    first, second = done.stdout.splitlines()
    assert "Paris" in first and "Rome" in second and done.stderr.count("tokens a second") == 2


@full
def test_chat_names_what_is_wrong(tmp_path):
    (tmp_path / "m.gguf").write_text("<html>")
    for model, cause in ((tmp_path / "m.gguf", "is not a GGUF file"), (tmp_path, "Can't load")):
        done = chat(model, "Hello")
        assert done.returncode == 1 and cause in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


@full
def test_an_answer_ends_where_the_template_ends_it(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL, eos_token="<|endoftext|>")
    model = built("llama", vocab_size=len(tokenizer), num_hidden_layers=1).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0], model.lm_head.weight[tokenizer.vocab["<|im_end|>"], 0] = 50, 5
    assert "1 token:" in chat(gguf_files.write(tmp_path / "m.gguf", model, "Q8_0", tokenizer), "Hello").stderr


@full
def test_chat_refuses_weights_that_are_missing_or_cut(tmp_path):
    hf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    model, file = built("llama"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path, state_dict={k: x for k, x in model.state_dict().items() if "up_proj" not in k})
    for contents, cause in ((file.read_bytes(), "has no weights for"), (file.read_bytes()[:-9], "Can't load")):
        file.write_bytes(contents)
        done = chat(tmp_path, "Hello")
        assert done.returncode == 1 and cause in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
