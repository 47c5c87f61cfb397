"""Small copies of architectures, each with a loss and random batches to train on."""

import diffusers
import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional

from support.architectures import _DECODER, _HALVES, _PAIR, _TEXT


def _tokens(length=11):
    return torch.randint(3, 211, (3, length))


def _text():
    mask = torch.arange(11) < torch.tensor([[11], [8], [int(torch.randint(4, 11, ()))]])
    return {"input_ids": (tokens := _tokens()), "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def _pair():
    return _text() | {"labels": _tokens(7)}


def _images():
    return {"x": torch.randn(6, 3, 32, 32), "labels": torch.randint(5, (6,))}


def _noisy():
    return {"x": torch.randn(2, 3, 12, 8), "times": torch.randint(1000, (2,)), "noise": torch.randn(2, 3, 12, 8)}


def _own_loss(model, **batch):
    return model(**batch).loss


def _classifying(model, x, labels):
    return functional.cross_entropy(model(x), labels, label_smoothing=0.1)


def _denoising(model, x, times, noise):
    return functional.mse_loss(model(x + noise, times).sample, noise)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Embedding(211, 10, padding_idx=0), nn.Linear(9, 5)
        self.lstm, self.gru = nn.LSTM(10, 7, batch_first=True, bidirectional=True), nn.GRU(14, 9, batch_first=True)

    def forward(self, x):
        return self.last(self.gru(self.lstm(self.table(x))[0])[0]).mT


def _transformer(title, batch, **options):
    kind = getattr(hf, title)
    return lambda: kind(kind.config_class(**options, use_cache=False)), _own_loss, batch


def _unet():
    return diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
    )


def _resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))


def _mobilenet():
    blocks = [[1, 8, 1, 1], [4, 16, 1, 2], [4, 16, 1, 1]]
    return torchvision.models.MobileNetV2(5, 0.5, blocks, dropout=0.0)


def _timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options), _classifying, _images


_BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_T5 = {"d_kv": 12, "d_ff": 72, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0, "decoder_start_token_id": 0}
#: What makes a model, its loss, and what makes a batch. None has dropout, whose numbers differ from the CPU's.
ARCHITECTURES = {
    "resnet": (_resnet, lambda model, x, labels: model(x, labels=labels).loss, _images),
    "mobilenet": (_mobilenet, _classifying, _images),
    "convnext": _timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 12, 16, 24)),
    "vit": _timm("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=2, embed_dim=48),
    "bert": _transformer("BertForMaskedLM", _text, **_TEXT, **_BERT),
    "gpt2": _transformer("GPT2LMHeadModel", _text, vocab_size=211, **_GPT2),
    "llama": _transformer("LlamaForCausalLM", _text, **_DECODER),
    "t5": _transformer("T5ForConditionalGeneration", _pair, **_PAIR, **_T5),
    "bart": _transformer("BartForConditionalGeneration", _pair, **_PAIR, **_HALVES, dropout=0.0),
    "recurrent": (Recurrent, _classifying, lambda: {"x": _tokens(5), "labels": torch.randint(2, (3, 5))}),
    "unet": (_unet, _denoising, _noisy),
}
