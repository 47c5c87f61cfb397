"""Small copies of published architectures, with random weights. Only the device changes, and nothing may fall back."""

import copy

import diffusers
import pytest
import timm
import torch
import torchvision
import transformers as hf
from torch.utils._pytree import tree_leaves, tree_map_only

from support import architectures
from support.architectures import _DECODER, _HALVES, _PAIR, _TEXT, inputs_of

_HEADS = {**_DECODER, "head_dim": 12}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_STATES = {"vocab_size": 211, "hidden_size": 48, "num_hidden_layers": 2, "state_size": 8}
_VISION = {**_TEXT, "image_size": 64, "patch_size": 16}
_BACKBONE = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 12}
_ROUTED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}

TRANSFORMERS = architectures.TRANSFORMERS | {
    "distilbert": ("DistilBertModel", "text", {"vocab_size": 211, "dim": 48, "n_layers": 2, "hidden_dim": 72}),
    "modernbert": ("ModernBertModel", "text", {**_TEXT, "pad_token_id": 0, "local_attention": 4}),
    "longformer": ("LongformerModel", "text", {**_TEXT, "attention_window": 4}),
    "falcon": ("FalconForCausalLM", "text", {**_STATES, "num_attention_heads": 4}),
    "gptj": ("GPTJForCausalLM", "text", {"vocab_size": 211, "n_embd": 48, "n_layer": 2, "n_head": 4, "rotary_dim": 4}),
    "gemma3": ("Gemma3ForCausalLM", "text", {**_HEADS, "sliding_window": 5}),
    "mixtral": ("MixtralForCausalLM", "text", {**_DECODER, "num_local_experts": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "text", {**_HEADS, **_EXPERTS, "num_experts": 4}),
    # Each token takes every expert, so that rounding to 16 bits can't change its choice.
    "olmoe": ("OlmoeForCausalLM", "text", {**_DECODER, "num_experts": 3, "num_experts_per_tok": 3}),
    "gpt_oss": ("GptOssForCausalLM", "text", {**_HEADS, **_EXPERTS, "num_local_experts": 4, "sliding_window": 5}),
    "deepseek": ("DeepseekV3ForCausalLM", "text", {**_DECODER, **_EXPERTS, **_LATENT, **_ROUTED}),
    "mamba": ("MambaForCausalLM", "text", _STATES),
    "mamba2": (
        "Mamba2ForCausalLM",
        "text",
        {**_STATES, "num_heads": 8, "head_dim": 12, "n_groups": 2, "chunk_size": 4},
    ),
    "marian": ("MarianMTModel", "pair", {**_PAIR, **_HALVES, "decoder_start_token_id": 0}),
    "hubert": ("HubertModel", "sound", {**_TEXT, "conv_dim": [16] * 7, "num_conv_pos_embeddings": 16}),
    "dinov2": ("Dinov2Model", "image", {**_VISION, "image_size": 48}),
    "siglip": ("SiglipVisionModel", "image", _VISION),
    "yolos": ("YolosForObjectDetection", "image", {**_VISION, "image_size": [48, 80], "num_detection_tokens": 5}),
    "detr": ("DetrForObjectDetection", "image", {**_HALVES, "d_model": 48, "backbone_config": _BACKBONE}),
}
TIMM = architectures.TIMM | {"test_efficientnet": {}, "test_nfnet": {}}
_BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_ATTENTION = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}
#: A class, its configuration, and its inputs. A tuple stands for random numbers of that shape.
DIFFUSERS = {
    "unet": (
        "UNet2DModel",
        {
            **_BLOCKS,
            "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
            "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
        },
        {"sample": (2, 3, 12, 8), "timestep": 7},
    ),
    "dit": (
        "DiTTransformer2DModel",
        {**_ATTENTION, "sample_size": 8},
        {"hidden_states": (2, 4, 8, 8), "timestep": [3, 9], "class_labels": [1, 5]},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        {
            **_ATTENTION,
            "sample_size": 8,
            "in_channels": 4,
            "joint_attention_dim": 10,
            "caption_projection_dim": 24,
            "pooled_projection_dim": 6,
        },
        {
            "hidden_states": (2, 4, 8, 8),
            "encoder_hidden_states": (2, 5, 10),
            "pooled_projections": (2, 6),
            "timestep": [3, 9],
        },
    ),
    "wan": (
        "WanTransformer3DModel",
        {**_ATTENTION, "in_channels": 4, "text_dim": 10, "ffn_dim": 32, "rope_max_seq_len": 32},
        {"hidden_states": (1, 4, 3, 8, 6), "encoder_hidden_states": (1, 5, 10), "timestep": [3]},
    ),
}
TORCHVISION = (*architectures.TORCHVISION, "r3d_18", "lraspp_mobilenet_v3_large")
NAMES = (*TRANSFORMERS, *TIMM, *TORCHVISION, *DIFFUSERS)
IN_CI = ("deberta", "convnextv2_atto")


def built(name):
    """A model on the CPU, and its positional and named inputs."""
    if name in TRANSFORMERS:
        title, kind, options = TRANSFORMERS[name]
        model = getattr(hf, title)
        inputs = {key: torch.from_numpy(x) for key, x in inputs_of(kind).items()}
        return model(model.config_class(**options)).eval(), (), inputs
    if name in DIFFUSERS:
        title, options, inputs = DIFFUSERS[name]
        inputs = {key: torch.randn(x) if isinstance(x, tuple) else torch.tensor(x) for key, x in inputs.items()}
        return getattr(diffusers, title)(**options).eval(), (), inputs
    if name in TIMM:
        model = timm.create_model(name, **TIMM[name])
    else:
        model = torchvision.models.get_model(name, **{"weights_backbone": None} if name.startswith("lraspp") else {})
    inputs = torch.randn(8, 3, 4, 16, 16) if name == "r3d_18" else torch.randn(8, 3, 64, 64)
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
    model.train()(inputs)  # Statistics from a batch keep the signal alive through all layers.
    return model.eval(), (inputs[:2],), {}


def outputs(model, args, kwargs, device, dtype, generates=False):
    """Its results in floating point, as one vector. A decoder's are the logits of each step."""
    model = copy.deepcopy(model).to(device, dtype)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), (args, kwargs)
    )
    if generates and isinstance(model, hf.GenerationMixin):
        kwargs = {key: kwargs[key].flip(1) for key in ("input_ids", "attention_mask")}  # The padding goes left.
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        results = model.generate(**kwargs, **options, return_dict_in_generate=True, output_logits=True).logits
    else:
        results = model(*args, **kwargs)
    results = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    assert all(x.device.type == device for x in results)
    return torch.cat([x.cpu().flatten().double() for x in results])


def error(got, want):
    return (got - want).norm() / want.norm()


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in IN_CI else pytest.mark.full) for x in NAMES])
@torch.no_grad()
def test_it_matches_the_cpu(name):
    given = built(name)
    got, want = (outputs(*given, device, torch.float32, generates=True) for device in ("tileweld", "cpu"))
    assert error(got, want) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["bert", "t5", "whisper", "vit_tiny_patch16_224", "unet", "qwen3", "olmoe", "mamba"])
@torch.no_grad()
def test_in_16_bits_it_is_as_close_as_the_cpu(name, dtype):
    model, args, kwargs = built(name)
    exact = outputs(copy.deepcopy(model).to(dtype), args, kwargs, "cpu", torch.float32)
    got, peer = (outputs(model, args, kwargs, device, dtype) for device in ("tileweld", "cpu"))
    assert error(got, exact) < 2 * error(peer, exact)


@pytest.mark.full
@torch.no_grad()
def test_mask_rcnn():
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    anchors = torchvision.models.detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    limits = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 10, "box_detections_per_img": 3}
    model = torchvision.models.detection.MaskRCNN(backbone, 3, rpn_anchor_generator=anchors, **limits).eval()
    image = torch.rand(3, 50, 60)
    want, got = model([image]), model.to("tileweld")([image.to("tileweld")])
    assert len(want[0]["boxes"]) == 3
    torch.testing.assert_close(got, want, check_device=False, atol=1e-4, rtol=1e-4)


def random_boxes(count):
    corners = torch.rand(count, 2) * 30 - 5
    return torch.cat([corners, corners + torch.rand(count, 2) * 20], 1)


@pytest.mark.parametrize("count", [0, 157])
def test_suppressing_boxes(count):
    boxes, scores = random_boxes(count), torch.rand(count)
    got, want = (torchvision.ops.nms(boxes.to(device), scores.to(device), 0.3) for device in ("tileweld", "cpu"))
    assert got.tolist() == want.tolist()


@pytest.mark.parametrize(("samples", "aligned"), [(-1, True), pytest.param(2, False, marks=pytest.mark.full)])
def test_aligning_regions(samples, aligned):
    x, regions = torch.randn(2, 3, 11, 14), torch.cat([torch.randint(2, (9, 1)), random_boxes(9)], 1)
    got, want = (
        torchvision.ops.roi_align(x.to(device), regions.to(device), (3, 2), 0.5, samples, aligned)
        for device in ("tileweld", "cpu")
    )
    torch.testing.assert_close(got.cpu(), want)
