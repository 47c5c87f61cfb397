"""Turns the speech in a WAV file into text, with Whisper from its safetensors.

python examples/transcribe.py speech.wav
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tileweld as tw

MODEL = "openai/whisper-tiny"
#: Samples: in a second, in a frame of the spectrum, between frames, and in what the model hears at a time.
RATE, FRAME, HOP, CHUNK = 16000, 400, 160, 30 * 16000


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    files = ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
    return Path(snapshot_download(model, allow_patterns=files))


def samples_of(path: Path) -> np.ndarray:
    """One channel at 16 kHz, from -1 to 1."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    rate, samples = wavfile.read(path)
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        samples = (samples - (limits.max + 1 + limits.min) / 2) / 2 ** (limits.bits - 1)
    return resample_poly(samples.mean(1) if samples.ndim > 1 else samples, RATE, rate)


def spectrum(samples: np.ndarray, bands: int) -> np.ndarray:
    """Logarithms of power, by frame and by band of Slaney's mel scale, which is linear up to 1 kHz."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    filters = [np.interp(hertz, edges[at : at + 3], (0, 2, 0)) / (edges[at + 2] - edges[at]) for at in range(bands)]
    padded = np.pad(np.pad(samples, (0, CHUNK - len(samples))), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[:-1:HOP] * np.hanning(FRAME + 1)[:-1]
    logarithms = np.log10(np.maximum(np.abs(np.fft.rfft(frames)) ** 2 @ np.transpose(filters), 1e-10))
    return ((np.maximum(logarithms, logarithms.max() - 8) + 4) / 4).astype(np.float32)


class Network:
    def __init__(self, config: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
        self.config, self.weights = config, {name.removeprefix("model."): values for name, values in weights.items()}
        self.heads = config["decoder_attention_heads"]
        self.width = config["d_model"] // self.heads

    def linear(self, x: tw.Tensor, name: str) -> tw.Tensor:
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, x: tw.Tensor, name: str) -> tw.Tensor:
        return tw.layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def project(self, x: tw.Tensor, name: str, parts: str) -> Iterator[tw.Tensor]:
        for part in parts:
            y = self.linear(x, f"{name}.{part}_proj")
            yield tw.permute(tw.reshape(y, (*y.shape[:2], self.heads, self.width)), (0, 2, 1, 3))

    def attend(self, x: tw.Tensor, name: str, *operands: tw.Tensor, causal: bool = False) -> tw.Tensor:
        y = tw.permute(tw.attention(*operands, causal=causal), (0, 2, 1, 3))
        return x + self.linear(tw.reshape(y, x.shape), f"{name}.out_proj")

    def feed_forward(self, x: tw.Tensor, layer: str) -> tw.Tensor:
        y = tw.gelu(self.linear(self.norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1"))
        return x + self.linear(y, f"{layer}.fc2")

    def layers(self, half: str) -> list[str]:
        return [f"{half}.layers.{number}" for number in range(self.config[f"{half}_layers"])]

    def encoder(self) -> tw.Graph:
        """From a spectrum to the keys and values that each layer of the decoder attends to."""
        g = tw.Graph()
        x = g.input("spectrum", (CHUNK // HOP, self.config["num_mel_bins"]))[None, None]
        for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
            taps = self.weights[f"{name}.weight"].transpose(0, 2, 1)[:, None]
            x = tw.gelu(tw.conv2d(x, taps, self.weights[f"{name}.bias"], (1, stride), (0, 1)))
        x = x[0] + self.weights["encoder.embed_positions.weight"]
        for layer in self.layers("encoder"):
            name = f"{layer}.self_attn"
            x = self.attend(x, name, *self.project(self.norm(x, f"{name}_layer_norm"), name, "qkv"))
            x = self.feed_forward(x, layer)
        x = self.norm(x, "encoder.layer_norm")
        for layer in self.layers("decoder"):
            for part, y in zip("kv", self.project(x, f"{layer}.encoder_attn", "kv"), strict=True):
                g.output(f"{layer}.heard.{part}", y)
        return g

    def decoder(self) -> tw.Graph:
        """From one token and the cache, to the logits of the next and the longer cache."""
        g, past = tw.Graph(), tw.Dim("past", max=self.config["max_target_positions"] - 1)
        table = g.constant(self.weights["decoder.embed_tokens.weight"], "float32")
        places = g.constant(self.weights["decoder.embed_positions.weight"], "float32")
        x = tw.gather(table, g.input("token", (1, 1), "int32")) + places[past : past + 1]

        def given(name: str, length: Any) -> tw.Tensor:
            return g.input(name, (1, self.heads, length, self.width))

        for layer in self.layers("decoder"):
            name = f"{layer}.self_attn"
            q, *new = self.project(self.norm(x, f"{name}_layer_norm"), name, "qkv")
            names = [f"{layer}.said.{part}" for part in "kv"]
            cache = (g.output(each, tw.concat([given(each, past), y], 2)) for each, y in zip(names, new, strict=True))
            x, name = self.attend(x, name, q, *cache), f"{layer}.encoder_attn"
            heard = (given(f"{layer}.heard.{part}", self.config["max_source_positions"]) for part in "kv")
            x = self.attend(x, name, *self.project(self.norm(x, f"{name}_layer_norm"), name, "q"), *heard)
            x = self.feed_forward(x, layer)
        g.output("logits", self.norm(x[0], "decoder.layer_norm") @ tw.permute(table, (1, 0)))
        return g


def tokens_of(heard: dict[str, Any], decoder: tw.Program, settings: dict[str, Any], language: str | None) -> list[int]:
    """Decodes greedily. Unless it is told the language, the model's first guess decides."""
    specs = ((name, spec.shape) for name, spec in decoder.inputs.items() if ".said." in name)
    cache: dict[str, Any] = {name: np.empty((*shape[:2], 0, shape[3]), np.float32) for name, shape in specs}

    def step(feeds: dict[str, Any]) -> np.ndarray:
        cache.update(decoder.run(feeds, to_host=False))
        return cache.pop("logits").numpy()[0]

    def after(token: int) -> np.ndarray:
        feeds = {"token": [[token]], **heard, **cache}
        try:
            return step(feeds)
        except tw.InputError:  # If a tensor left float16's range, it is float32 from now on.
            return step(feeds)

    logits, prompt = after(settings["decoder_start_token_id"]), [settings["no_timestamps_token_id"]]
    if languages := settings.get("lang_to_id"):
        if language and f"<|{language}|>" not in languages:
            raise ValueError(f"The model knows no language {language!r}. Give a code such as en or de")
        spoken = languages[f"<|{language}|>"] if language else max(languages.values(), key=logits.__getitem__)
        prompt[:0] = spoken, settings["task_to_id"]["transcribe"]
    *_, logits = map(after, prompt)
    logits[settings["begin_suppress_tokens"]] = -np.inf
    tokens: list[int] = []
    while len(tokens) + len(prompt) + 1 < settings["max_length"]:
        logits[settings["suppress_tokens"]] = -np.inf
        if (token := int(logits[: settings["eos_token_id"] + 1].argmax())) == settings["eos_token_id"]:
            break
        tokens.append(token)
        logits = after(token)
    return tokens


def main(arguments: Sequence[str] | None = None) -> None:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sound", type=Path)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--language", help="a code such as en; by default the model guesses")
    parser.add_argument("--backend", help="a backend, or auto")
    parser.add_argument("--device", help="an index, or part of a name")
    parser.add_argument("--precision", choices=("float16", "float32"), default="float16")
    args = parser.parse_args(arguments)

    samples, folder = samples_of(args.sound), folder_of(args.model)
    config, settings = (json.loads((folder / name).read_bytes()) for name in ("config.json", "generation_config.json"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    network = Network(config, load_file(folder / "model.safetensors"))
    options = {"backend": args.backend, "device": args.device, "precision": args.precision}
    encoder, decoder = (tw.compile(graph, **options) for graph in (network.encoder(), network.decoder()))
    for start in range(0, len(samples), CHUNK):
        heard = encoder.run(
            {"spectrum": spectrum(samples[start : start + CHUNK], config["num_mel_bins"])}, to_host=False
        )
        print(tokenizer.decode(tokens_of(heard, decoder, settings, args.language)).strip(), flush=True)


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Install what the examples need with: pip install 'tileweld[examples]'")
    except (tw.TileweldError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
