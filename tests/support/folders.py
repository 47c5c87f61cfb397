"""Writes small random models with many kinds of settings, and what transformers makes of each.

It runs in the exporters' environment: python folders.py ROOT. Each folder under ROOT gets a want.json.
"""

import json
import shutil
import string
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

QUESTION, STEPS = "why is the sky blue", 12
TOKENS = np.random.default_rng(0).integers(3, 30, 20).tolist()
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }} so{% endfor %}"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SENTENCEPIECE = {"tokenizer_class": "LlamaTokenizer"}
PADDING = {"strategy": {"Fixed": 40}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
TRUNCATION = {"max_length": 8, "strategy": "LongestFirst", "direction": "Right", "stride": 0}

#: Changes to the configuration of a model that has every bias, and a head of its own.
NETWORKS = {
    "no-biases": {"attention_bias": False, "mlp_bias": False},
    "tied-but-stored": {"tie_word_embeddings": True},
    "llama3-rope": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 16}, "rope_parameters": None},
    "two-ropes": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "mistral-window": {"model_type": "mistral", "sliding_window": 6},
    "qwen2-no-window": {"model_type": "qwen2", "sliding_window": 6},
    "qwen2-window": {"model_type": "qwen2", "sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1},
    "qwen2-layer-types": {
        "model_type": "qwen2",
        "sliding_window": 6,
        "use_sliding_window": True,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
#: Changes to files, by their names.
PROMPTS = {
    "truncation": {"tokenizer.json": {"truncation": TRUNCATION}},
    "padding": {"tokenizer.json": {"padding": PADDING}},
    "template-list": {
        "tokenizer_config.json": {
            "chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": TEMPLATE}]
        }
    },
    "template-tags": {
        "chat_template.jinja": "{% for m in messages * 2 %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ {'b': '<', 'a': 1} | tojson }}{{ tools is none }}{{ add_bos_token }}"
    },
    "no-template": {"tokenizer_config.json": {"chat_template": None}},
    "special-tokens-map": {"special_tokens_map.json": {"bos_token": "</s>"}},
    "added-token": {"tokenizer_config.json": {"added_tokens_decoder": {"99": {"content": "sky", "special": False}}}},
    "sentencepiece": {"tokenizer_config.json": SENTENCEPIECE},
    "sentencepiece-legacy": {"tokenizer_config.json": SENTENCEPIECE | {"legacy": True}},
    "sentencepiece-no-space": {"tokenizer_config.json": SENTENCEPIECE | {"add_prefix_space": False}},
}
ANSWERS = {
    "penalty": {"repetition_penalty": 3.0},
    "top-k": {"do_sample": True, "temperature": 9.0, "top_k": 1},
    "top-p": {"do_sample": True, "temperature": 9.0, "top_p": 0.001},
    "limit": {"max_new_tokens": 5, "suppress_tokens": list(range(0, 99, 2))},
}
SAMPLERS = [
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3},
    {"top_k": 0, "min_p": 0.1, "begin_suppress_tokens": [1, 2], "suppress_tokens": [5]},
]
SPEECH = {
    "detected": {},
    "language": {"language": "german"},
    "task": {"language": "<|fr|>", "task": "translate"},
    "forced": {"forced_decoder_ids": [[1, 102], [2, 104]], "repetition_penalty": 2.0},
}


def variant(base, name, changes):
    folder = shutil.copytree(base, base.with_name(name))
    for file, change in changes.items():
        if isinstance(change, dict):
            before = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
            change = json.dumps(before | change)
        (folder / file).write_text(change)
    return folder


def expect(folder, **want):
    (folder / "want.json").write_text(json.dumps(want))


def save_tokenizer(folder, marks=(), **options):
    """A token for each character, 99 in all, and then the marks."""
    names = ["<unk>", "<s>", "</s>", "▁", *string.printable[:95]]
    vocabulary = {name: number for number, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([*names[:3], *marks])
    tokenizer.save(str(folder / "tokenizer.json"))
    options |= {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))


def randomized(network):
    for name, values in network.named_parameters():
        if name.endswith("bias"):
            values.normal_(std=0.2)
    return network


def prompt_in(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template is None:
        return tokenizer(QUESTION).input_ids
    return tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True).input_ids


def language_models(base):
    options = {"attention_bias": True, "mlp_bias": True, "initializer_range": 0.3, "eos_token_id": None}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **SIZES, **options)
    network = randomized(transformers.LlamaForCausalLM(config))
    network.save_pretrained(base)
    save_tokenizer(base, chat_template=TEMPLATE, add_bos_token=False)
    load = transformers.AutoModelForCausalLM.from_pretrained

    sharded = base.with_name("stray-shard")
    network.save_pretrained(sharded, max_shard_size="40KB")
    folders = [variant(base, name, {"config.json": changes}) for name, changes in NETWORKS.items()]
    folders += [sharded, variant(base, "stray-file", {})]
    doubled = {name: 2 * values for name, values in load_file(base / "model.safetensors").items()}
    for folder in folders[-2:]:
        for name in ("consolidated", "model-00001-of-00009", "old", "zzz"):
            save_file(doubled, folder / f"{name}.safetensors")
    for folder in folders:
        expect(folder, tokens=TOKENS, logits=load(folder)(torch.tensor([TOKENS])).logits[0].tolist())

    for name, changes in PROMPTS.items():
        folder = variant(base, name, changes)
        expect(folder, prompt=prompt_in(folder))

    prompt, tokenizer = torch.tensor([prompt_in(base)]), transformers.AutoTokenizer.from_pretrained(base)
    for name, changes in ANSWERS.items():
        folder = variant(base, name, {"generation_config.json": {"max_new_tokens": STEPS} | changes})
        answer = load(folder).generate(prompt)[0, prompt.shape[1] :]
        expect(folder, text=tokenizer.decode(answer, skip_special_tokens=True))

    cases, outputs = [], {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    for options in SAMPLERS:
        step = network.generate(torch.tensor([TOKENS]), do_sample=True, max_new_tokens=1, **options, **outputs)
        cases.append({"options": options, "logits": step.logits[0][0].tolist(), "scores": step.scores[0][0].tolist()})
    expect(base, tokens=TOKENS, samplers=cases)


def speech_models(base):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"encoder_attention_heads": 1, "decoder_attention_heads": 2, "max_target_positions": 32}
    marks = {"decoder_start_token_id": 99, "bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 2}
    config = transformers.WhisperConfig(vocab_size=106, init_std=0.4, tie_word_embeddings=False, **sizes, **marks)
    network = randomized(transformers.WhisperForConditionalGeneration(config))
    network.save_pretrained(base)
    languages, tasks = {"<|en|>": 100, "<|de|>": 101, "<|fr|>": 102}, {"transcribe": 103, "translate": 104}
    generation = {"lang_to_id": languages, "task_to_id": tasks, "no_timestamps_token_id": 105, "max_length": STEPS}
    generation |= {"suppress_tokens": [7], "begin_suppress_tokens": [2], "forced_decoder_ids": [[1, None], [2, 103]]}
    (base / "generation_config.json").write_text(json.dumps(generation | marks))
    save_tokenizer(base, ["<|startoftranscript|>", *languages, "<|transcribe|>", "<|translate|>", "<|notimestamps|>"])
    extractor, tokenizer = transformers.WhisperFeatureExtractor(), transformers.AutoTokenizer.from_pretrained(base)
    extractor.save_pretrained(base)

    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 16000).astype(np.float32)
    np.save(base / "samples.npy", samples)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    for name, changes in SPEECH.items():
        folder = variant(base, name, {"generation_config.json": changes})
        tokens = transformers.WhisperForConditionalGeneration.from_pretrained(folder).generate(features)[0]
        expect(folder, text=tokenizer.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.no_grad():
        language_models(Path(sys.argv[1], "llama"))
        speech_models(Path(sys.argv[1], "whisper"))
