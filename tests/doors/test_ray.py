"""The Ray example, on a Ray of its own that keeps to the loopback interface."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.examples import example
from support.onnx_cases import onnxruntime_run

pytestmark = pytest.mark.tools

sentences, script = example("rank_sentences"), example("embed_with_ray").__file__
WORDS, RANDOM = " ".join(sentences.SENTENCES).split(), np.random.default_rng(0)
TEXTS = [None, "", *(" ".join(RANDOM.choice(WORDS, RANDOM.integers(2, 9))) for _ in range(397))]


def embed(folder, workers, kills=False):
    """Gives the rows in order, and the workers that have run."""
    pq.write_table(pa.table({"id": range(len(TEXTS)), "text": TEXTS}), folder / "texts.parquet")
    sentences.find("onnx/model.onnx")
    # Without this file, Ray asks the clouds' metadata services where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    variables = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables |= {"RAY_DEDUP_LOGS": "0", "PYTHONUNBUFFERED": "1"}
    options = ["--workers", str(workers), "--batch", "8", "--weights", sentences.find("tokenizer.json").parent]
    command = [sys.executable, script, folder / "texts.parquet", folder / "out", "--backend", "opencl", *options]
    ids, lines = [], []
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        for line in child.stdout:
            lines.append(line)
            if found := re.search(r"Worker (\d+) runs on", line):
                ids.append(int(found[1]))
                if kills and len(ids) == 1:
                    os.kill(ids[0], signal.SIGKILL)
    assert child.returncode == 0, "".join(lines)
    return pq.read_table(folder / "out").sort_by("id").to_pydict(), ids


@pytest.fixture(scope="module")
def want():
    feeds = sentences.tokenize(TEXTS[1:])
    tokens = onnxruntime_run(sentences.find("onnx/model.onnx"), feeds)["last_hidden_state"].astype(np.float64)
    sums = (tokens * feeds["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@pytest.mark.full
@pytest.mark.parametrize(("workers", "kills"), [(1, False), (2, False), (1, True), (2, True)])
def test_every_row_is_embedded_once(tmp_path, want, workers, kills):
    rows, ids = embed(tmp_path, workers, kills)
    assert (rows["id"], rows["text"], rows["embedding"][0]) == (list(range(len(TEXTS))), TEXTS, None)
    np.testing.assert_allclose(rows["embedding"][1:], want, atol=1e-5)
    assert len(set(ids)) >= max(workers, 2 * kills)
