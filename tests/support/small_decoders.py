"""Small decoders with random weights. Their matrices are whole blocks wide, and their windows are short."""

import torch
import transformers as hf

_SIZES = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_HEADS = {**_SIZES, "head_dim": 8}
_WINDOW = {"sliding_window": 5}
_LINEAR = {f"linear_{x}_head_dim": 16 for x in ("key", "value")} | {"linear_num_key_heads": 2}
MODELS = {
    "llama": _HEADS,
    "qwen3": _HEADS,
    "qwen3_moe": {**_HEADS, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma3_text": {**_HEADS, **_WINDOW, "num_hidden_layers": 6, "query_pre_attn_scalar": 8},
    "phi3": {**_SIZES, **_WINDOW},
    "mixtral": {**_HEADS, **_WINDOW, "num_local_experts": 4},
    "gpt_oss": {**_HEADS, **_WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": {**_HEADS, **_LINEAR, "num_hidden_layers": 4, "linear_num_value_heads": 4},
    "lfm2": {**_SIZES, "full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "gpt2": {"vocab_size": 211, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2},
}


def built(name, experts_implementation=None, **changes):
    config = hf.AutoConfig.for_model(name, **MODELS[name] | changes)
    model = hf.AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation).eval()
    with torch.no_grad():
        for key, x in model.named_parameters():
            x += 0.1 * torch.randn_like(x) * (x.ndim == 1 or key.endswith("bias"))  # Norms and biases start out even.
    return model
