"""Speaks a sentence to a WAV file, with a Piper voice. Text needs the program espeak-ng, and --phonemes doesn't.

python examples/speak.py "Hello, world." --output hello.wav
"""

import argparse
import json
import shutil
import subprocess
import sys
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tileweld as tw

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def download() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download(VOICES, VOICE + ".json")
    return Path(hf_hub_download(VOICES, VOICE))


def settings_of(voice: Path) -> dict[str, Any]:
    return json.loads(Path(f"{voice}.json").read_bytes())


def feeds_of(phonemes: str, settings: dict[str, Any]) -> dict[str, np.ndarray]:
    """The voice takes a pause after each phoneme, between a start and an end mark."""
    numbers, noise = settings["phoneme_id_map"], settings["inference"]
    ids = [number for sound in f"^{phonemes}" if sound in numbers for number in numbers[sound] + numbers["_"]]
    ids += numbers["$"]
    scales = np.array([noise["noise_scale"], noise["length_scale"], noise["noise_w"]], np.float32)
    return {"input": np.array([ids], np.int64), "input_lengths": np.array([len(ids)], np.int64), "scales": scales}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text")
    parser.add_argument("--phonemes", action="store_true", help="the text is already in the phonetic alphabet")
    parser.add_argument("--voice", type=Path, help="a voice's .onnx file, with its .onnx.json beside it")
    parser.add_argument("--output", default="speech.wav")
    parser.add_argument("--backend")
    options = parser.parse_args(arguments)
    if not options.phonemes and not shutil.which("espeak-ng"):
        sys.exit("Text needs espeak-ng. Install it, or give phonemes and --phonemes")
    voice = options.voice or download()
    settings, phonemes = settings_of(voice), options.text
    if not options.phonemes:
        command = ["espeak-ng", "-q", "--ipa", "-v", settings["espeak"]["voice"]]
        spoken = subprocess.run(command, input=options.text, capture_output=True, encoding="utf-8", check=True).stdout
        phonemes = ", ".join(spoken.strip().splitlines()) + "."
    with tw.load(voice, options.backend) as model:
        samples = model.run(feeds_of(phonemes, settings))["output"].ravel()
    rate = settings["audio"]["sample_rate"]
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {len(samples) / rate:.1f} s to {options.output}")


if __name__ == "__main__":
    main()
