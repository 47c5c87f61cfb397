"""Exports a Llama-shaped decoder with its cache, and decodes greedily with transformers.

It runs in the exporters' environment: python decoders.py FOLDER [MODEL]. With no model it makes a small random one, and
saves that too.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

PROMPT, STEPS = [1, 104, 37, 190, 52, 8, 77], 64


class WithCache(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, attention_mask, past):
        cache = transformers.DynamicCache()
        for at in range(0, len(past), 2):
            cache.update(past[at], past[at + 1], at // 2)
        result = self.network(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache, use_cache=True)
        return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))


def main(folder, name=None):
    torch.manual_seed(0)
    if name is None:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=211, num_hidden_layers=2, initializer_range=0.2, **sizes)
        network = transformers.LlamaForCausalLM(config).eval()
        network.save_pretrained(folder)
    else:
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = list(PROMPT)
    for _ in range(STEPS):
        tokens.append(int(network(torch.tensor([tokens])).logits[0, -1].argmax()))
    np.savez(Path(folder, "tokens.npz"), prompt=PROMPT, answer=tokens[len(PROMPT) :])

    config, any_size = network.config, torch.export.Dim.DYNAMIC
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in names]
    torch.onnx.export(
        WithCache(network).eval(),
        (torch.tensor([PROMPT]), torch.ones(1, 5 + len(PROMPT), dtype=torch.int64), past),
        str(Path(folder, "decoder.onnx")),
        input_names=["input_ids", "attention_mask", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({1: any_size}, {1: any_size}, [{2: any_size} for _ in names]),
        verbose=False,
    )


if __name__ == "__main__":
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        main(*sys.argv[1:])
