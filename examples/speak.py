"""Speaks a sentence to a WAV file, with a Piper voice. Text needs the program espeak-ng, and --phonemes doesn't.

python examples/speak.py "Hello, world." --output hello.wav
"""

import argparse
import re
import shutil
import subprocess
import sys
import unicodedata
import wave
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from model_folder import Fields, Settings, any_value, settings

import tileweld as tw

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
#: What the example implements of a voice's .onnx.json.
FIELDS: Fields = {
    **any_value("audio espeak inference phoneme_id_map dataset language num_symbols speaker_id_map piper_version"),
    "phoneme_type": ("espeak", "PhonemeType.ESPEAK"),
    "phoneme_map": ({},),
    "num_speakers": (1,),
}


def download() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download(VOICES, VOICE + ".json")
    return Path(hf_hub_download(VOICES, VOICE))


def settings_of(voice: Path) -> Settings:
    return settings(Path(f"{voice}.json"), required=True).check(FIELDS)


def feeds_of(phonemes: str, config: Settings) -> dict[str, np.ndarray]:
    """The voice takes a pause after each phoneme, between a start and an end mark."""
    numbers, noise = config["phoneme_id_map"], config["inference"]
    sounds = unicodedata.normalize("NFD", phonemes)  # As in training, an accent is a phoneme of its own.
    if unknown := set(sounds) - numbers.keys():
        raise ValueError(f"The voice has no phoneme {min(unknown)!r}")
    ids = [number for sound in f"^{sounds}" for number in numbers[sound] + numbers["_"]]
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
    config, phonemes = settings_of(voice), options.text
    if not options.phonemes:
        command = ["espeak-ng", "-q", "--ipa", "-v", config["espeak"]["voice"]]
        spoken = subprocess.run(command, input=options.text, capture_output=True, encoding="utf-8", check=True).stdout
        spoken = re.sub(r"\([a-z-]+\)", "", spoken)  # It marks a foreign word with its language, as in (fr).
        phonemes = ", ".join(spoken.strip().splitlines()) + "."
    with tw.load(voice, options.backend) as model:
        samples = model.run(feeds_of(phonemes, config))["output"].ravel()
    rate = config["audio"]["sample_rate"]
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {len(samples) / rate:.1f} s to {options.output}")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Install what the examples need with: pip install 'tileweld[examples]'")
    except (tw.TileweldError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
