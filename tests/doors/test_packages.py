"""Published packages that call ONNX Runtime give their usual results with only the session swapped."""

import os
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from support.examples import example
from support.onnx_cases import relative_error

pytestmark = [pytest.mark.tools, pytest.mark.full]

SWAP = """
import sys, numpy as np, onnxruntime
if sys.argv[1] == "swapped":
    import tileweld.ort
    onnxruntime.InferenceSession = tileweld.ort.InferenceSession
"""
PIPER = """
from piper import PiperVoice, SynthesisConfig
voice, quiet = PiperVoice.load(sys.argv[3]), SynthesisConfig(noise_scale=0, noise_w_scale=0)
session, chunks = voice.session, voice.synthesize("Hello there. How are you?", quiet)
results = [chunk.audio_float_array for chunk in chunks]
"""
FASTEMBED = """
from fastembed import TextEmbedding
name = "sentence-transformers/all-MiniLM-L6-v2"
model = TextEmbedding(name, specific_model_path=sys.argv[3], local_files_only=True)
session, texts = model.model.model, ["A cat sat.", "Prices rose sharply in March, and fell in May.", "No."]
results = list(model.embed(texts, batch_size=2))
"""
SAVE = """
assert type(session).__module__.startswith("tileweld") == (sys.argv[1] == "swapped")
np.savez(sys.argv[2], *results)
"""


def minilm(folder):
    for name in (
        "onnx/model.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    ):
        (folder / name.rpartition("/")[2]).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    return folder


@pytest.mark.parametrize(
    ("packages", "script", "model", "count"),
    [
        ("piper-tts pathvalidate", PIPER, lambda folder: example("speak").download(), 2),
        ("fastembed loguru mmh3 py-rust-stemmers tokenizers<1", FASTEMBED, minilm, 3),
    ],
    ids=["piper", "fastembed"],
)
def test_only_the_session_is_swapped(tmp_path, packages, script, model, count):
    site, path, results = tmp_path / "site", model(tmp_path), []
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", site, *packages.split()], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(site), "TILEWELD_BACKEND": "vulkan-direct"}
    for way in ("usual", "swapped"):
        subprocess.run(
            [sys.executable, "-c", SWAP + script + SAVE, way, tmp_path / way, path], env=environment, check=True
        )
        results.append(list(np.load(tmp_path / f"{way}.npz").values()))
    assert len(results[0]) == count
    for want, got in zip(*results, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype) and relative_error(got, want) < 1e-3
