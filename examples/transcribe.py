"""Turns the speech in a WAV file into text, with Whisper from its safetensors.

python examples/transcribe.py speech.wav
"""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from model_folder import Settings, Weights, folder_of, weights_in
from sampling import Sampler, end_tokens, generation_in
from tokenizing import tokenizer_in
from whisper_settings import (
    CHUNK,
    FRAME,
    HOP,
    RATE,
    WHISPER_GENERATION,
    WHISPER_TOKENIZER,
    config_in,
    longest_transcript,
    prompt_of,
)

import tileweld as tw

MODEL = "openai/whisper-tiny"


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
    def __init__(self, config: Settings, weights: Weights) -> None:
        self.config = config
        self.weights = Settings("The model", {name.removeprefix("model."): weights[name] for name in weights})

    def linear(self, x: tw.Tensor, name: str) -> tw.Tensor:
        y = x @ self.weights[f"{name}.weight"].T
        return y if name.endswith("k_proj") else y + self.weights[f"{name}.bias"]

    def heads(self, name: str) -> tuple[int, int]:
        """Their number and width, in the half of the network that `name` belongs to."""
        count = self.config[f"{name.partition('.')[0]}_attention_heads"]
        return count, self.config["d_model"] // count

    def norm(self, x: tw.Tensor, name: str) -> tw.Tensor:
        return tw.layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def project(self, x: tw.Tensor, name: str, parts: str) -> Iterator[tw.Tensor]:
        for part in parts:
            y = self.linear(x, f"{name}.{part}_proj")
            yield tw.permute(tw.reshape(y, (*y.shape[:2], *self.heads(name))), (0, 2, 1, 3))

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
            count, width = self.heads(name)
            return g.input(name, (1, count, length, width))

        for layer in self.layers("decoder"):
            name = f"{layer}.self_attn"
            q, *new = self.project(self.norm(x, f"{name}_layer_norm"), name, "qkv")
            names = [f"{layer}.said.{part}" for part in "kv"]
            cache = (g.output(each, tw.concat([given(each, past), y], 2)) for each, y in zip(names, new, strict=True))
            x, name = self.attend(x, name, q, *cache), f"{layer}.encoder_attn"
            heard = (given(f"{layer}.heard.{part}", self.config["max_source_positions"]) for part in "kv")
            x = self.attend(x, name, *self.project(self.norm(x, f"{name}_layer_norm"), name, "q"), *heard)
            x = self.feed_forward(x, layer)
        is_tied = self.config.get("tie_word_embeddings", True) and "proj_out.weight" not in self.weights
        head = table if is_tied else g.constant(self.weights["proj_out.weight"], "float32")
        g.output("logits", self.norm(x[0], "decoder.layer_norm") @ tw.permute(head, (1, 0)))
        return g


def tokens_of(
    heard: dict[str, Any], decoder: tw.Program, generation: Settings, prompt: list[int | None]
) -> Iterator[int]:
    """Decodes greedily, up to the end mark. Where the prompt leaves the language open, the model's guess decides."""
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

    tokens, logits = prompt[:1], after(prompt[0])
    for token in prompt[1:]:
        tokens.append(max(generation["lang_to_id"].values(), key=logits.__getitem__) if token is None else token)
        logits = after(tokens[-1])
    sampler, ends = Sampler.of(generation), end_tokens(generation)
    while (token := sampler.choose(logits, tokens, is_first=len(tokens) == len(prompt))) not in ends:
        yield token
        tokens.append(token)
        logits = after(token)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sound", type=Path)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--language", help="a code such as en; by default the model's own, or its guess")
    parser.add_argument("--task", choices=("transcribe", "translate"), help="by default the model's own")
    parser.add_argument("--backend", help="a backend, or auto")
    parser.add_argument("--device", help="an index, or part of a name")
    parser.add_argument("--precision", choices=("float16", "float32"), default="float16")
    args = parser.parse_args(arguments)

    samples, folder = samples_of(args.sound), folder_of(args.model)
    config, generation = config_in(folder), generation_in(folder, WHISPER_GENERATION)
    prompt = prompt_of(config, generation, args.language, args.task)
    limit = longest_transcript(config, generation, len(prompt))
    tokenizer, network = tokenizer_in(folder, WHISPER_TOKENIZER), Network(config, weights_in(folder))
    options = {"backend": args.backend, "device": args.device, "precision": args.precision}
    encoder, decoder = (tw.compile(graph, **options) for graph in (network.encoder(), network.decoder()))
    for start in range(0, len(samples), CHUNK):
        heard = encoder.run(
            {"spectrum": spectrum(samples[start : start + CHUNK], config["num_mel_bins"])}, to_host=False
        )
        tokens = list(islice(tokens_of(heard, decoder, generation, prompt), limit))
        # The tokenizer drops the other marks, but takes a timestamp for text.
        print(re.sub(r"<\|\d+\.\d+\|>", "", tokenizer.decode(tokens)).strip(), flush=True)
        if len(tokens) == limit:
            print(f"[The text from {start // RATE} s on was cut at the model's {limit} tokens]", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Install what the examples need with: pip install 'tileweld[examples]'")
    except (tw.TileweldError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
