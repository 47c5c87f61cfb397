"""Chats with a Llama-shaped language model, straight from its safetensors.

python examples/generate.py "Why is the sky blue?"
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tileweld as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Weights that share one scale, when they have 4 bits.
BLOCK = 32

Config = dict[str, Any]
#: Gives a tensor of the model by its name, or None.
Weights = Callable[[str], np.ndarray | None]


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(model, allow_patterns=["model*.safetensors", "*.json", "*.jinja"], ignore_patterns="*/*")
    )


def settings(path: Path) -> Config:
    return json.loads(path.read_bytes()) if path.exists() else {}


def weights_in(folder: Path) -> Weights:
    """A safetensors file is the length of its table of contents, that table in JSON, and the tensors' bytes."""
    types, found = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}, {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            if (length := int.from_bytes(file.read(8), "little")) > path.stat().st_size:
                raise ValueError(
                    f"{path} is not a whole safetensors file. If it is a Git LFS pointer, run git lfs pull"
                )
            found |= {name: (path, 8 + length, entry) for name, entry in json.loads(file.read(length)).items()}

    def mapped(name: str) -> np.ndarray | None:
        if name not in found:
            return None
        path, start, entry = found[name]
        if entry["dtype"] not in types:
            raise ValueError(f"Its tensor {name!r} is of type {entry['dtype']}, which this example lacks")
        if entry["dtype"] == "BF16":
            import ml_dtypes  # noqa: F401  It teaches NumPy that type, and takes half a second.
        return np.memmap(path, types[entry["dtype"]], "r", start + entry["data_offsets"][0], tuple(entry["shape"]))

    return mapped


def frequencies(config: Config, width: int) -> np.ndarray:
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    plain = rope.get("rope_theta", 10000.0) ** -(np.arange(0, width, 2) / width)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return plain / rope["factor"]
        case "llama3":
            turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
            kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
            return plain * (kept + (1 - kept) / rope["factor"])
        case other:
            raise ValueError(f"The model scales its positions by {other!r}, which this example lacks")


def in_4_bits(weights: np.ndarray) -> list[np.ndarray]:
    """Words of eight codes, and for each block a scale and the code of 0."""

    def quantized(rows: np.ndarray) -> list[np.ndarray]:
        blocks = rows.reshape(-1, BLOCK).T.astype(np.float32, order="C")  # NumPy is slow along a short last axis.
        low, high = blocks.min(0, initial=0), blocks.max(0, initial=0)
        scales = np.where(high > low, (high - low) / 15, 1)
        zeros = np.rint(-low / scales)
        codes = np.rint(blocks / scales + zeros).clip(0, 15).astype(np.uint8)
        words = np.ascontiguousarray((codes[::2] | codes[1::2] << 4).T).view(np.int32)
        return [x.reshape(len(rows), -1) for x in (words, scales, zeros.astype(np.uint8))]

    with ThreadPoolExecutor(8) as pool:
        pieces = pool.map(quantized, np.array_split(weights, min(len(weights), weights.size // 2**18 + 1)))
    return [np.concatenate(each) for each in zip(*pieces, strict=True)]


def kept_in_4_bits(weights: np.ndarray) -> list[np.ndarray]:
    """Keeps them in a folder beside their file, if it may write there, for as long as that file is unchanged."""
    if not isinstance(weights, np.memmap):
        return in_4_bits(weights)
    path, changed = Path(f"{weights.filename}.4-bit", f"{weights.offset}.npy"), os.stat(weights.filename).st_mtime_ns
    with suppress(OSError, ValueError, EOFError):
        if path.stat().st_mtime_ns == changed:
            kept = np.load(path, "r")
            return [kept[name][0] for name in kept.dtype.names]
    parts, partial = in_4_bits(weights), path.with_suffix(f".{os.getpid()}.npy")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        np.save(partial, np.array([tuple(parts)], [("", x.dtype, x.shape) for x in parts]))
        os.utime(partial, ns=(changed, changed))
        partial.replace(path)
    return parts


def decoder(config: Config, weights: Weights, context: int, half: bool, packed: bool) -> tw.Graph:
    """It takes any number of new tokens and a cache of any length, and gives the next token and the longer cache."""
    if config.get("model_type") not in ("llama", "mistral", "qwen2") or config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"Its config.json is for a model of type {config.get('model_type')!r}, not a Llama-shaped one")
    heads = config["num_attention_heads"]
    shared, width = config.get("num_key_value_heads") or heads, config.get("head_dim") or config["hidden_size"] // heads
    g, new, past = tw.Graph(), tw.Dim("new", max=context), tw.Dim("past", max=context)
    tokens, narrow = g.input("tokens", (1, new), "int32"), "float16" if half else "float32"

    def read(name: str) -> np.ndarray:
        if (values := weights(name)) is None:
            raise ValueError(f"Its safetensors have no tensor {name!r}")
        return values

    def constant(values: np.ndarray) -> tw.Tensor:
        """The host keeps float16 as it is, and with `half` whatever else fits that."""
        with np.errstate(over="ignore"):
            short = values.astype(narrow, copy=False) if values.dtype != np.float16 else values
        return tw.cast(
            g.constant(short if short is values or np.isfinite(short).all() else values, copy=False), "float32"
        )

    def matrix(values: np.ndarray) -> tw.Tensor:
        if not packed or values.shape[1] % BLOCK:
            return constant(values)
        return tw.dequantize_blocks(*(g.constant(x, copy=False) for x in kept_in_4_bits(values)))

    def linear(x: tw.Tensor, name: str) -> tw.Tensor:
        y, bias = x @ tw.permute(matrix(read(f"{name}.weight")), (1, 0)), weights(f"{name}.bias")
        return y if bias is None else y + bias

    def norm(x: tw.Tensor, name: str) -> tw.Tensor:
        return tw.rms_norm(x, read(f"{name}.weight"), epsilon=config["rms_norm_eps"])

    angles = np.arange(context)[:, None, None] * frequencies(config, width)
    cos, sin = (g.constant(table)[past : past + new] for table in (np.cos(angles), np.sin(angles) * [[-1], [1]]))

    def in_heads(x: tw.Tensor) -> tw.Tensor:
        return tw.permute(tw.reshape(x, (1, new, x.shape[2] // width, width)), (0, 2, 1, 3))

    def rotated(x: tw.Tensor) -> tw.Tensor:
        halves = tw.reshape(x, (*x.shape[:3], 2, width // 2))
        return tw.reshape(halves * cos + halves[..., ::-1, :] * sin, x.shape)

    def cached(k: tw.Tensor, v: tw.Tensor, name: str) -> list[tw.Tensor]:
        earlier, later = g.input(name, (2, shared, past, width), narrow), tw.cast(tw.concat([k, v]), narrow)
        return [tw.cast(x, "float32") for x in tw.split(g.output(name, tw.concat([earlier, later], 2)), 2)]

    table = constant(read("model.embed_tokens.weight"))
    x = tw.gather(table, tokens)
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (in_heads(linear(y, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        y = tw.attention(rotated(q), *cached(rotated(k), v, f"{layer}.cache"), causal=True)
        x = x + linear(tw.reshape(tw.permute(y, (0, 2, 1, 3)), (1, new, heads * width)), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(y, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + linear(tw.swish(gate) * up, f"{layer}.mlp.down_proj")
    head = table if config.get("tie_word_embeddings") else matrix(read("lm_head.weight"))
    logits = g.output("logits", norm(x[0, -1:], "model.norm") @ tw.permute(head, (1, 0)))
    g.output("token", tw.argmax(logits, 1, keepdims=True))
    return g


class Step(NamedTuple):
    token: tw.DeviceArray
    logits: tw.DeviceArray
    cache: dict[str, Any]

    def choice(self, temperature: float) -> int:
        if not temperature:
            return int(self.token.numpy()[0, 0])
        return int(
            np.argmax(self.logits.numpy() / temperature + np.random.default_rng().gumbel(size=self.logits.shape))
        )


class Generator:
    """Remembers the tokens that its cache holds, so that a conversation's next turn reads only what is new."""

    def __init__(
        self, config: Config, weights: Weights, context: int, precision: str, bits: int = 16, **options: Any
    ) -> None:
        graph = decoder(config, weights, context, precision == "float16", bits == 4)
        self.program, self.context = tw.compile(graph, precision=precision, **options), context
        specs = ((name, spec) for name, spec in self.program.inputs.items() if name != "tokens")
        self._empty = {name: np.empty((*shape[:2], 0, shape[3]), dtype) for name, (shape, dtype) in specs}
        self._cache: dict[str, Any] = self._empty
        self._read: list[int] = []

    def after(self, prompt: Sequence[int], temperature: float = 0.0, ahead: bool = True) -> Iterator[int]:
        """The tokens that follow, until the context is full.

        With `ahead`, a greedy step is queued before the host has seen its token, so the device never waits for Python.
        """
        if not 0 < len(prompt) <= self.context:
            raise ValueError(f"The prompt has {len(prompt)} tokens, and must have from 1 to {self.context}")
        if len(prompt) <= len(self._read) or list(prompt[: len(self._read)]) != self._read:
            self._cache, self._read = self._empty, []
        tokens, queued = list(prompt[len(self._read) :]), None
        while len(self._read) < self.context:
            try:
                step, queued = queued or self._start([tokens], self._cache), None
                if ahead and not temperature and len(tokens) == 1 and len(self._read) + 1 < self.context:
                    step.token.prefetch()
                    queued = self._start(step.token, step.cache)
                chosen = step.choice(temperature)
            except tw.InputError:  # If a tensor left float16's range, it is float32 from now on.
                step, queued = self._start([tokens], self._cache), None
                chosen = step.choice(temperature)
            self._read += tokens
            self._cache, tokens = step.cache, [chosen]
            yield chosen

    def _start(self, tokens: Any, cache: dict[str, Any]) -> Step:
        tokens = np.array(tokens, np.int32) if isinstance(tokens, list) else tokens
        outputs = self.program.run({"tokens": tokens, **cache}, to_host=False)
        return Step(outputs.pop("token"), outputs.pop("logits"), outputs)


def prompt_of(messages: list[dict[str, str]], folder: Path) -> str:
    """A model with no template for chats goes on from the plain text."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    options, file = settings(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    marks = {
        name: mark["content"] if isinstance(mark, dict) else mark or ""
        for name, mark in options.items()
        if name.endswith("_token")
    }
    template = file.read_text("utf-8") if file.exists() else options.get("chat_template")
    if not isinstance(template, str):
        return f"{marks.get('bos_token', '')}{''.join(message['content'] for message in messages)}"
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        messages=messages, add_generation_prompt=True, strftime_now=datetime.now().strftime, **marks
    )


def main(arguments: Sequence[str] | None = None) -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", help="without one, each line of input is a turn of a conversation")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--backend", help="a backend, or auto")
    parser.add_argument("--device", help="an index, or part of a name")
    parser.add_argument("--precision", choices=("float16", "float32"), default="float16")
    parser.add_argument(
        "--bits", type=int, choices=(4, 16), default=16, help="4 quantizes the weights, into a folder beside them"
    )
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    parser.add_argument("--context", type=int, default=4096, help="the most tokens in a conversation")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    args = parser.parse_args(arguments)

    folder = folder_of(args.model)
    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    ends = np.ravel((config | settings(folder / "generation_config.json")).get("eos_token_id")).tolist()
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    context = min(args.context, config.get("max_position_embeddings", args.context), window or args.context)
    generator = Generator(
        config, weights_in(folder), context, args.precision, args.bits, backend=args.backend, device=args.device
    )

    messages = []
    for line in sys.stdin if args.prompt is None else [args.prompt]:
        messages.append({"role": "user", "content": line.rstrip("\n")})
        prompt = tokenizer.encode(prompt_of(messages, folder), add_special_tokens=False).ids
        answer, text, times = [], "", [time.perf_counter()]
        for _, token in zip(range(args.tokens), generator.after(prompt, args.temperature), strict=False):
            times.append(time.perf_counter())
            if token in ends:
                break
            answer.append(token)
            # A character may take several tokens.
            whole = tokenizer.decode(answer).rstrip("\ufffd")
            print(whole[len(text) :], end="", flush=True)
            text = whole
        print()
        messages.append({"role": "assistant", "content": text})
        if len(times) > 2:
            rate = 1 / np.median(np.diff(times[1:]))
            print(
                f"[{len(prompt)} tokens read in {times[1] - times[0]:.2f} s, then {rate:.1f} tokens per second]",
                file=sys.stderr,
            )


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Install what the examples need with: pip install 'tileweld[examples]'")
    except (tw.TileweldError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
