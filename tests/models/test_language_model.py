"""SmolLM2 with its real weights, whose residual stream has values of tens of thousands."""

import numpy as np
import pytest

import tileweld as tw
from support import llama
from support.examples import example
from support.onnx_cases import relative_error
from support.samples import ROOT
from support.sweeps import always_on

pytestmark = pytest.mark.tools


@always_on("opencl")
def test_float16_logits_follow_the_exact_ones(backend):
    config, weights, folder = llama.download()
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = np.array(example("tokenizing").tokenizer_in(folder).encode(text).ids[:200])
    graph, feeds = llama.graph(config, weights, 200), llama.feeds(tokens)
    want = tw.reference(graph, feeds)["logits"]
    assert np.mean(want.argmax(1)[:-1] == tokens[1:]) > 0.5, "the graph should be a model that knows this licence"
    got = tw.compile(graph, backend, precision="float16").run(feeds)["logits"]
    assert relative_error(got, want) < 0.02 and np.mean(got.argmax(1) == want.argmax(1)) >= 0.99
