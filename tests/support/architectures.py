"""Small copies of published architectures with random weights, and their export by PyTorch's default exporter.

The exporting runs in an environment of its own: python architectures.py FOLDER NAME...
A name that ends in "+" is exported with symbolic sizes, and run at several.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

_TEXT = {
    "vocab_size": 211,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 72,
}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PAIR = {"vocab_size": 211, "d_model": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 72))
}

#: A transformers class, the inputs that it takes, and its configuration.
TRANSFORMERS = {
    "bert": ("BertModel", "text", _TEXT),
    "roberta": ("RobertaModel", "text", _TEXT),
    "deberta": ("DebertaV2Model", "text", {**_TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "mpnet": ("MPNetModel", "text", _TEXT),
    "clip_text": ("CLIPTextModel", "text", {**_TEXT, "bos_token_id": 1, "eos_token_id": 2}),
    "gpt2": ("GPT2LMHeadModel", "text", {"vocab_size": 211, "n_embd": 48, "n_layer": 2, "n_head": 4}),
    "gpt_neox": ("GPTNeoXForCausalLM", "text", _TEXT),
    "bloom": ("BloomForCausalLM", "text", {"vocab_size": 211, "hidden_size": 48, "n_layer": 2, "n_head": 4}),
    "opt": ("OPTForCausalLM", "text", {**_TEXT, "ffn_dim": 72, "word_embed_proj_dim": 48}),
    "llama": ("LlamaForCausalLM", "text", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", "text", {**_DECODER, "head_dim": 12}),
    "gemma2": ("Gemma2ForCausalLM", "text", {**_DECODER, "head_dim": 12, "sliding_window": 5}),
    "phi3": ("Phi3ForCausalLM", "text", _DECODER),
    "t5": (
        "T5Model",
        "pair",
        {**_PAIR, "d_kv": 12, "d_ff": 72, "num_layers": 2, "num_heads": 4, "attn_implementation": "eager"},
    ),
    "bart": ("BartModel", "pair", {**_PAIR, **_HALVES}),
    "whisper": ("WhisperModel", "spectrum", {**_PAIR, **_HALVES, "num_mel_bins": 9, "max_source_positions": 15}),
    "wav2vec2": ("Wav2Vec2Model", "sound", {**_TEXT, "conv_dim": [16] * 7, "num_conv_pos_embeddings": 16}),
    "segformer": ("SegformerForSemanticSegmentation", "image", {"depths": [1] * 4, "decoder_hidden_size": 24}),
    "videomae": ("VideoMAEModel", "video", {**_TEXT, "image_size": 32, "num_frames": 4}),
}
TIMM = {
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 2},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "embed_dim": 24, "depths": (2, 2), "num_heads": (2, 4)},
    "convnextv2_atto": {"depths": (1, 1, 1, 1)},
    "mobilevit_xxs": {},
}
TORCHVISION = ("shufflenet_v2_x0_5", "mobilenet_v3_small", "squeezenet1_1")
NAMES = (*TRANSFORMERS, *TIMM, *TORCHVISION)


def inputs_of(kind, more=0):
    rng, batch, length = np.random.default_rng(more), 2 + more % 2, 11 + more
    tokens, answer = rng.integers(3, 211, (batch, length)), rng.integers(3, 211, (batch, 7 + 2 * more))
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    text = {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    return {
        "text": text,
        "pair": {**text, "decoder_input_ids": answer},
        "spectrum": {"input_features": normal(batch, 9, 30), "decoder_input_ids": answer},
        "sound": {"input_values": normal(batch, 2000 + 331 * more)},
        "image": {"pixel_values": normal(batch, 3, 64 + 32 * (more % 3), 64 + 32 * (more // 2))},
        "video": {"pixel_values": normal(1, 4, 3, 32, 32)},
    }[kind]


def export(network, inputs, path, others=(), **options):
    """Gives the feeds with the first of the network's results as "y", for the inputs and then for the others."""
    import torch

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *given):
            if not hasattr(network, "config"):
                return self.network(*given)
            return self.network(**dict(zip(inputs, given, strict=True)))[0]

    arguments, flat = tuple(map(torch.from_numpy, inputs.values())), Flat().eval()
    options |= {"input_names": list(inputs), "output_names": ["y"], "verbose": False}
    if others:
        changes = [
            {n for each in others for n in np.flatnonzero(np.subtract(each[name].shape, x.shape))}
            for name, x in inputs.items()
        ]
        options["dynamic_shapes"] = (tuple({int(n): torch.export.Dim.AUTO for n in axes} for axes in changes),)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(flat, arguments, str(path), **options)
        return [{**each, "y": flat(*map(torch.from_numpy, each.values())).numpy()} for each in (inputs, *others)]


def export_small(name, path, steps=()):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torch

        torch.manual_seed(0)
        if name in TRANSFORMERS:
            import transformers

            title, kind, options = TRANSFORMERS[name]
            made = getattr(transformers, title)
            return export(
                made(made.config_class(**options, use_cache=False)),
                inputs_of(kind),
                path,
                [inputs_of(kind, more) for more in steps],
            )
        import timm
        import torchvision

        network = timm.create_model(name, **TIMM[name]) if name in TIMM else torchvision.models.get_model(name)
        if name.startswith("shufflenet"):
            # With random weights its full depth magnifies rounding: PyTorch's own float16 is then 3% off.
            network = torchvision.models.ShuffleNetV2([2, 2, 2], [24, 48, 96, 192, 1024])
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            # Statistics from a batch keep the signal alive through all layers.
            network.train()(torch.randn(16, 3, 64, 64))
        # The exporter's optimizer spoils ShuffleNet: ONNX Runtime too is then far from PyTorch.
        others, optimize = [inputs_of("image", more) for more in steps], not name.startswith("shufflenet")
        return export(network, inputs_of("image"), path, others, optimize=optimize)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        steps = (1, 5, 2) if name.endswith("+") else ()
        for number, run in enumerate(export_small(name.rstrip("+"), Path(sys.argv[1], f"{name}.onnx"), steps)):
            np.savez(Path(sys.argv[1], f"{name}{number}.npz"), **run)
