"""Ranks sentences by how close they are in meaning to a query, with the ONNX model Xenova/all-MiniLM-L6-v2.

python examples/rank_sentences.py "How do I get the bread to rise?" "Knead in more yeast." "The bus is late."
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from model_folder import any_value, settings
from tokenizing import tokenizer_from

import tileweld as tw

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my code run faster on a graphics card?"
SENTENCES = (
    "The cat slept on the warm windowsill all afternoon.",
    "Fusing GPU kernels saves memory traffic and speeds programs up.",
    "She paid for the groceries with a credit card.",
    "A profiler shows where a program spends its time.",
    "Rain is expected along the coast tomorrow.",
)


def find(name: str, folder: Path | None = None) -> Path:
    """One of the model's files: from a folder, or else from Hugging Face, which is asked only once."""
    if folder is not None:
        return Path(folder, name)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(MODEL, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(MODEL, name))


def tokenizer_definition(folder: Path | None = None) -> dict[str, Any]:
    """tokenizer.json, set to pad a batch to its longest sentence and to cut one where sentence-transformers does.

    A folder may hold that library's settings, which must ask for no more than the mean of the tokens.
    """
    path = find("tokenizer.json", folder)
    definition, folder = settings(path, required=True), path.parent
    pooling = {"pooling_mode": ("mean",), "pooling_mode_mean_tokens": (True,), "pooling_mode_*": (False,)}
    settings(folder / "1_Pooling/config.json").check(pooling | any_value("*embedding_dimension include_prompt"))
    settings(folder / "config_sentence_transformers.json").check(
        any_value("__version__ model_type prompts") | {"similarity_fn_name": ("cosine",)}
    )
    for module in json.loads((folder / "modules.json").read_bytes()) if (folder / "modules.json").exists() else ():
        if not module["type"].endswith((".Transformer", ".Pooling", ".Normalize")):
            raise ValueError(f"modules.json lists {module['type']}, which this example doesn't implement")
    options = settings(folder / "sentence_bert_config.json")
    options.check(any_value("max_seq_length") | {"do_lower_case": (False,)})

    padding = definition.get("padding") or {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    padding |= {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    longest = options.get("max_seq_length") or 256
    truncation = {"max_length": longest, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    return definition | {"padding": padding, "truncation": truncation}


def tokenize(sentences: Sequence[str], folder: Path | None = None) -> dict[str, np.ndarray]:
    """The model's inputs, padded to the longest sentence."""
    encoded = tokenizer_from(tokenizer_definition(folder)).encode_batch(list(sentences))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}


def embed(model: tw.Model, feeds: dict[str, np.ndarray]) -> np.ndarray:
    """A unit vector for each sentence: the direction of the mean of its tokens."""
    tokens = model.run(feeds)["last_hidden_state"]
    sums = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--backend", help="a backend, or auto")
    parser.add_argument("--device", help="an index, or part of a name")
    parser.add_argument("--quantized", action="store_true", help="use the model's 8-bit file")
    parser.add_argument("--weights", type=Path, help="a folder with tokenizer.json and onnx/")
    args = parser.parse_args(arguments)

    feeds = tokenize([args.query, *args.sentences], args.weights)
    path = find("onnx/model_quantized.onnx" if args.quantized else "onnx/model.onnx", args.weights)
    with tw.load(path, args.backend, device=args.device) as model:
        vectors = embed(model, feeds)
        print(f"Device: {model.specialize(feeds).device}")
    print(f"Query: {args.query}")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], args.sentences, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Install what the examples need with: pip install 'tileweld[examples]'")
    except (tw.TileweldError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
