"""People's whole programs, with only the device's name changed, against the CPU. Nothing may fall back."""

import contextlib
import copy

import diffusers
import numpy as np
import pytest
import sentence_transformers
import timm
import tokenizers
import torch
import transformers as hf
from PIL import Image

from support.architectures import _DECODER, _HALVES, _PAIR, _TEXT
from support.modules import error

full = pytest.mark.full
DEVICES = ("tileweld", "cpu")
SENTENCES = ["a cat sat on the mat", "prices rose in march", "the sun rose"]
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
WORDS = ["<pad>", "<s>", "</s>", "<unk>", *sorted({*" ".join(SENTENCES).split()})]


def small_tokenizer(**options):
    words = {word: at for at, word in enumerate([*WORDS, *map(str, range(len(WORDS), 211))])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, model_max_length=8, **names, **options)


def saved(folder, model):
    model.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return str(folder)


def small_llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER | options, initializer_range=0.2)).eval()


def small_or(name):
    return pytest.mark.parametrize("name", [None, pytest.param(name, marks=full)])


@contextlib.contextmanager
def counting():
    """Gives what the block adds to each count."""
    before, cost = torch.tileweld.stats(), {}
    yield cost
    cost |= {name: count - before[name] for name, count in torch.tileweld.stats().items() if name != "fallbacks"}


@small_or("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
def test_classifying_text(name, tmp_path):
    name = name or saved(tmp_path, hf.BertForSequenceClassification(hf.BertConfig(**_TEXT, initializer_range=0.2)))
    got, want = (hf.pipeline("text-classification", name, device=x)(SENTENCES, batch_size=3) for x in DEVICES)
    assert got == [{**each, "score": pytest.approx(each["score"], 1e-4)} for each in want]


@full
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "timm/resnet18.a1_in1k"])
def test_classifying_an_image(name):
    image = Image.radial_gradient("L").convert("RGB")
    got, want = (hf.pipeline("image-classification", name, device=device)(image) for device in DEVICES)
    assert got == [{**each, "score": pytest.approx(each["score"], 1e-3)} for each in want]


@full
@torch.inference_mode()
def test_timms_resnet():
    model, images = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(2, 3, 96, 96)
    want = model(images)
    assert error(model.to("tileweld")(images.to("tileweld")).cpu(), want) < 1e-4


@small_or("sentence-transformers/all-MiniLM-L6-v2")
def test_embedding_sentences(name, tmp_path):
    name = name or saved(tmp_path, hf.BertModel(hf.BertConfig(**_TEXT, initializer_range=0.2)))
    results = []
    for device in DEVICES:
        model = sentence_transformers.SentenceTransformer(name, device=device)
        vectors = model.encode(SENTENCES, convert_to_tensor=True)
        assert vectors.device.type == device
        results.append([torch.from_numpy(model.encode(SENTENCES)), model.similarity(vectors, vectors).cpu()])
    assert error(*results) < 1e-4


@full
@small_or("google-t5/t5-small")
def test_translating_with_beam_search(name, tmp_path):
    sizes = {"d_kv": 12, "d_ff": 72, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    name = name or saved(tmp_path, hf.T5ForConditionalGeneration(hf.T5Config(**_PAIR, **sizes)))
    texts = [f"translate English to German: {each}" for each in SENTENCES[:2]]
    tokens = hf.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_token_type_ids=False, return_tensors="pt"
    )
    options = {"num_beams": 3, "max_new_tokens": 10, "return_dict_in_generate": True, "output_scores": True}
    got, want = (
        hf.AutoModelForSeq2SeqLM.from_pretrained(name, device_map=device).generate(**tokens.to(device), **options)
        for device in DEVICES
    )
    assert got.sequences.tolist() == want.sequences.tolist()
    assert error(got.sequences_scores.cpu(), want.sequences_scores) < 1e-4


@full
def test_whisper_transcribes():
    times = np.arange(32000, dtype=np.float32) / 16000
    sound, options = np.sin(900 * times * (1 + times)), {"max_new_tokens": 6, "num_beams": 1}
    got, want = (
        hf.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=device)(
            sound, return_timestamps=True, generate_kwargs=options
        )
        for device in DEVICES
    )
    assert got == want and want["text"]


@full
def test_a_small_whisper_generates():
    sizes = {"num_mel_bins": 9, "max_source_positions": 15, "decoder_start_token_id": 1, "init_std": 0.2}
    config = hf.WhisperConfig(**_PAIR, **_HALVES, **sizes, begin_suppress_tokens=[5, 2])
    model, spectrum = hf.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 9, 30)
    got, want = (model.to(device).generate(spectrum.to(device), **GREEDY).tolist() for device in DEVICES)
    assert got == want


@small_or("HuggingFaceTB/SmolLM2-135M-Instruct")
def test_chatting_in_padded_batches(name, tmp_path):
    name = name or saved(tmp_path, small_llama(num_hidden_layers=1, tie_word_embeddings=True))
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.chat_template = tokenizer.chat_template or "{{ messages[0].content }}"
    chats = [[{"role": "user", "content": each}] for each in SENTENCES[:2]]
    pipelines = (hf.pipeline("text-generation", name, tokenizer=tokenizer, device=x, dtype="float32") for x in DEVICES)
    got, want = (pipeline(chats, batch_size=2, **GREEDY) for pipeline in pipelines)
    assert got == want


@full
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2},
        {"num_beams": 3},
        {"cache_implementation": "static"},
    ],
    ids=["greedy", "sampling", "beams", "static"],
)
def test_steady_generation_compiles_nothing_and_moves_only_tokens(options):
    model = small_llama().to("tileweld")

    def generate(length, count):
        prompt = torch.randint(3, 211, (2, length)).to("tileweld")
        return model.generate(prompt, **GREEDY | options | {"max_new_tokens": count, "min_new_tokens": count}).cpu()

    for length, count in ((9, 12), (12, 9), (14, 11), (10, 13)):
        generate(length, count)
    with counting() as cost:
        generate(11, 14)
    assert cost["compiles"] == 0, cost
    assert cost["bytes_to_device"] + cost["bytes_to_host"] < 14 * 211


def small_unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=48,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ).eval()


def small_parts(**options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return {
        "vae": diffusers.AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=4, **blocks, **options).eval(),
        "text_encoder": hf.CLIPTextModel(hf.CLIPTextConfig(**_TEXT, bos_token_id=1, eos_token_id=2)).eval(),
        "tokenizer": small_tokenizer(),
    }


def small_stable_diffusion(scheduler):
    options = {"PNDM": {"skip_prk_steps": True}, "DDIM": {"clip_sample": False}}.get(scheduler, {})
    return diffusers.StableDiffusionPipeline(
        **small_parts(),
        unet=small_unet(),
        scheduler=getattr(diffusers, f"{scheduler}Scheduler")(steps_offset=1, **options),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def check_pictures(pipeline, **options):
    def paint(steps):
        generator = torch.Generator().manual_seed(steps)
        images = pipeline(SENTENCES[0], num_inference_steps=steps, generator=generator, output_type="np", **options)
        return torch.from_numpy(images.images)

    pipeline.set_progress_bar_config(disable=True)
    want = paint(5)
    pipeline.to("tileweld")
    assert error(paint(5), want) < 1e-4
    paint(6)
    with counting() as cost:
        paint(8)
    assert cost["compiles"] == 0, cost


@full
@pytest.mark.parametrize(
    "scheduler", ["PNDM", "DDIM", "EulerAncestralDiscrete", "DPMSolverMultistep", "UniPCMultistep"]
)
def test_stable_diffusion(scheduler):
    check_pictures(small_stable_diffusion(scheduler))


def test_a_diffusion_pipeline_loads_onto_the_device(tmp_path):
    small_stable_diffusion("DDIM").save_pretrained(tmp_path)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path, device_map="tileweld")
    assert {part.device.type for part in (pipeline.unet, pipeline.vae, pipeline.text_encoder)} == {"tileweld"}


@full
def test_flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    widths = {"in_channels": 16, "joint_attention_dim": 48, "pooled_projection_dim": 48, "axes_dims_rope": (4, 6, 6)}
    pipeline = diffusers.FluxPipeline(
        **small_parts(shift_factor=0.1),
        text_encoder_2=hf.T5EncoderModel(hf.T5Config(**_PAIR, d_kv=12, d_ff=72, num_layers=1, num_heads=4)).eval(),
        tokenizer_2=small_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(**sizes, **widths, guidance_embeds=True).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
    check_pictures(pipeline, height=16, width=24, max_sequence_length=8)


@full
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_compiled_decoder_serves_many_calls(cache):
    model = small_llama()
    fast = copy.deepcopy(model).to("tileweld")
    fast.forward = torch.compile(fast.forward, backend="tileweld")
    costs = []
    for length in (9, 12, 14, 10, 13, 11):
        prompt, options = torch.randint(3, 211, (1, length)), GREEDY | {"cache_implementation": cache}
        want = model.generate(prompt, **options).tolist()
        with counting() as cost:
            assert fast.generate(prompt.to("tileweld"), **options).tolist() == want
        costs.append(cost)
    assert costs[-1]["compiles"] == 0, costs
    assert costs[-1]["bytes_to_device"] + costs[-1]["bytes_to_host"] < 6 * 211, costs


@pytest.mark.parametrize("kind", ["encoder", pytest.param("unet", marks=full)])
@torch.no_grad()
def test_a_compiled_model_moves_nothing(kind):
    model = small_unet() if kind == "unet" else hf.BertModel(hf.BertConfig(**_TEXT | {"num_hidden_layers": 1})).eval()
    fast = torch.compile(copy.deepcopy(model).to("tileweld"), backend="tileweld")
    for step in range(3):
        if kind == "unet":
            inputs = torch.randn(2, 4, 8, 8), torch.tensor(900 - step), torch.randn(2, 5, 48)
        else:
            inputs = torch.randint(211, (2, 9)), (torch.arange(9) < torch.tensor([[9], [4 + step]])).long()
        there = [x.to("tileweld") for x in inputs]
        with counting() as cost:
            got = fast(*there)[0]
        assert error(got.cpu(), model(*inputs)[0]) < 1e-4
    assert cost == {"compiles": 0, "bytes_to_device": 0, "bytes_to_host": 0}
