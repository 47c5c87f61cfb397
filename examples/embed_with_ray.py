"""Adds an embedding to each row of a Parquet data set, with Ray Data and the ONNX model Xenova/all-MiniLM-L6-v2.

python examples/embed_with_ray.py reviews.parquet embedded/ --column text [--address auto]
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from rank_sentences import find, tokenizer_definition
from tokenizing import tokenizer_from

import tileweld as tw


class Embedder:
    """One for each worker. The Model arrives pickled, and compiles for the GPU that Ray has given the worker."""

    def __init__(self, model: tw.Model, tokenizer: Any, column: str) -> None:
        self.model, self.tokenizer, self.column, self.started = model, tokenizer, column, False

    def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        texts = table[self.column].to_pylist()
        encoded = self.tokenizer.encode_batch([x or "" for x in texts])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        feeds = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}
        sums = (self.model.run(feeds)["last_hidden_state"] * feeds["attention_mask"][..., None]).sum(axis=1)
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        if not self.started:
            self.started = True
            print(f"Worker {os.getpid()} runs on {self.model.specialize(feeds).device}", flush=True)
        rows = [None if text is None else vector for text, vector in zip(texts, vectors, strict=True)]
        return table.append_column("embedding", pa.array(rows, pa.list_(pa.float32())))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a Parquet file or folder, which every machine can read")
    parser.add_argument("target", help="a new folder, which every machine can write")
    parser.add_argument("--column", default="text", help="the column to embed (default: %(default)s)")
    parser.add_argument("--address", default="local", help="a cluster's address, or auto (default: a new local Ray)")
    parser.add_argument("--workers", type=int, help="(default: one for each GPU that Ray knows)")
    parser.add_argument("--batch", type=int, default=64, help="rows in a run (default: %(default)s)")
    parser.add_argument("--backend", help="a backend, or auto")
    parser.add_argument("--weights", type=Path, help="a folder with tokenizer.json and onnx/")
    args = parser.parse_args(arguments)
    if min(args.batch, 1 if args.workers is None else args.workers) < 1:
        parser.error("--batch and --workers must be positive")

    import ray

    model = tw.load(find("onnx/model.onnx", args.weights), args.backend)
    tokenizer = tokenizer_from(tokenizer_definition(args.weights))
    # Ray would hide a GPU that it hasn't recognized from the workers that ask for none.
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    ray.init(args.address, **({"include_dashboard": False} if args.address == "local" else {}))
    rows = ray.data.read_parquet(args.source)
    types = dict(zip(rows.schema().names, map(str, rows.schema().types), strict=True))
    if "string" not in types.get(args.column, "") or "embedding" in types:
        parser.error(f"the data needs a column {args.column!r} of text, and none called 'embedding'. It has {types}")
    gpus = int(ray.cluster_resources().get("GPU", 0))
    workers = args.workers or max(gpus, 1)
    rows.repartition(target_num_rows_per_block=args.batch).map_batches(
        Embedder,
        fn_constructor_args=(model, tokenizer, args.column),
        batch_size=args.batch,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=workers),
        # Workers share the GPUs if they outnumber them. They leave the cores to reading and writing.
        num_gpus=gpus and 1 / -(-workers // gpus),
        num_cpus=0.1,
    ).write_parquet(args.target, mode=ray.data.SaveMode.ERROR)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Install what this needs with: pip install 'tileweld[examples]' 'ray[data]'")
    except (tw.TileweldError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
