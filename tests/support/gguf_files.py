"""Writes a model of `transformers` as GGUF, with llama.cpp's conventions."""

import json

import gguf
import numpy as np

_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss", "qwen3_5_text": "qwen35"}
#: The file's keys, and the configuration's names for them.
_KEYS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def write(path, model, format="F32", tokenizer=None, extra=(), keys=(), **options):
    """Matrices whose rows are whole blocks get the format. `extra` has more tensors, and `keys` other settings.

    Qwen3.5's heads aren't reordered, so its file holds another model than the one that is given.
    """
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    settings = {key: getattr(config, name, None) for key, name in _KEYS.items()} | _rope(config) | dict(keys)
    if architecture == "gpt-oss":
        settings["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "qwen35":
        settings |= {"full_attention_interval": 4, "rope.dimension_sections": [1, 1, 2, 0]}
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in settings.items():
        if value is not None:
            adders[type(value)](f"{architecture}.{key}", value)
    if tokenizer:
        _add_tokenizer(writer, tokenizer)
    else:
        writer.add_token_list([*map(str, range(config.vocab_size))])
    wanted = gguf.GGMLQuantizationType[format]
    for name, x in (*extra, *_tensors(model, architecture)):
        fits = x.ndim > 1 and not x.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] and name.endswith("weight")
        kind = wanted if fits else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(x), kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def _rope(config):
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    settings = {"rope.freq_base": float(rope["rope_theta"])} if rope else {}
    if rope.get("rope_type") in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        settings |= {"rope.scaling.original_context_length": rope.get("original_max_position_embeddings")}
    return settings


def _tensors(model, architecture):
    config, kind = model.config, next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        x, layer = parameter.detach().float().numpy(), name.split(".")[2 % len(name.split("."))]
        if ".experts." in name:
            yield from _experts(f"blk.{layer}.ffn", name.rpartition(".")[2], x, architecture == "gpt-oss")
            continue
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            x = x.reshape(-1, 2, config.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        x = x + 1 if architecture.startswith("gemma") and name.endswith("norm.weight") else x
        x = x.T if architecture == "gpt2" and name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")) else x
        x = -np.exp(x) if name.endswith("A_log") else x.squeeze(1) if name.endswith("conv1d.weight") else x
        name = name.removeprefix("transformer.").replace("dt_bias", "dt_proj.bias") + ".weight" * name.endswith("sinks")
        if architecture in ("gpt-oss", "qwen35") and "post_attention_layernorm" in name:
            yield f"blk.{layer}.post_attention_norm.weight", x
        else:
            yield names.get_name(name, (".weight", ".bias")), x


def _experts(prefix, name, x, is_interleaved):
    suffix = "bias" if name.endswith("bias") else "weight"
    x = x.swapaxes(1, 2) if is_interleaved and x.ndim == 3 else x
    if name.startswith("down"):
        return [(f"{prefix}_down_exps.{suffix}", x)]
    gate, up = (x[:, 0::2], x[:, 1::2]) if is_interleaved else np.split(x, 2, 1)
    return [(f"{prefix}_gate_exps.{suffix}", gate), (f"{prefix}_up_exps.{suffix}", up)]


def _add_tokenizer(writer, tokenizer):
    """One of byte pairs."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {*tokenizer.added_tokens_decoder}
    writer.add_tokenizer_model("gpt2"), writer.add_tokenizer_pre("smollm"), writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if at in special else 1 for at in range(len(tokens))])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id), writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_unk_token_id(tokenizer.unk_token_id), writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(False), writer.add_chat_template(tokenizer.chat_template)
