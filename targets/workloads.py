"""What is compiled: the quick suite, and real models' shapes. Only the shapes matter, so the weights are cheap."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks.language import DECODER, example, save_decoder

import tileweld as tw
from tileweld.conformance import Case, cases
from tileweld.conformance.guard import GuardedBackend
from tileweld.conformance.result import Failure, Unsupported
from tileweld.conformance.trial import Trial

Workload = Callable[[tw.Device], None]

_NOISE = np.random.default_rng(0).standard_normal(100_003, np.float32)
#: One layer of a Llama-shaped model of a billion weights.
_DECODER = DECODER | {"num_hidden_layers": 1, "vocab_size": 8000}


def _weights(*shape: int, terms: int = 1) -> np.ndarray:
    return np.resize(_NOISE / np.float32(math.sqrt(terms)), shape)


def _linear(x: tw.Tensor, outputs: int) -> tw.Tensor:
    return x @ _weights(x.shape[-1], outputs, terms=x.shape[-1]) + _weights(outputs)


def _conv(x: tw.Tensor, outputs: int, window: int, stride: int = 1) -> tw.Tensor:
    filters = _weights(outputs, window, window, x.shape[-1], terms=window * window * x.shape[-1])
    return tw.conv2d(x, filters, _weights(outputs), stride=stride, padding=window // 2)


def resnet50(batch: int) -> tw.Graph:
    """Two blocks of each stage, since the later ones have the second's kernels."""
    g = tw.Graph()
    x = tw.permute(g.input("images", (batch, 3, 224, 224)), (0, 2, 3, 1))
    x = tw.max_pool(tw.relu(_conv(x, 64, 7, 2)), 3, stride=2, padding=1)
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        for step, shortcut in ((stride, True), (1, False)):
            y = _conv(tw.relu(_conv(tw.relu(_conv(x, width, 1)), width, 3, step)), 4 * width, 1)
            x = tw.relu(y + (_conv(x, 4 * width, 1, step) if shortcut else x))
    g.output("classes", tw.softmax(_linear(tw.mean(x, (1, 2)), 1000)))
    return g


def transformer(batch: int, length: int) -> tw.Graph:
    """A layer of BERT-base."""
    g = tw.Graph()
    x, mask = g.input("x", (batch, length, 768)), g.input("mask", (batch, 1, 1, length), "bool")
    q, k, v = (tw.permute(tw.reshape(_linear(x, 768) * n, (batch, length, 12, 64)), (0, 2, 1, 3)) for n in (1, 2, 3))
    attended = tw.reshape(tw.permute(tw.attention(q, k, v, mask), (0, 2, 1, 3)), x.shape)
    x = tw.layer_norm(x + _linear(attended, 768), _weights(768), _weights(768))
    g.output("y", tw.layer_norm(x + _linear(tw.gelu(_linear(x, 3072)), 768), _weights(768), _weights(768)))
    return g


def attention(width: int, dtype: str) -> tw.Graph:
    """Causal and grouped, as in a decoder's prompt."""
    g = tw.Graph()
    q, k, v = (g.input(name, (1, heads, 2048, width), dtype) for name, heads in (("q", 16), ("k", 8), ("v", 8)))
    g.output("y", tw.attention(q, k, v, causal=True))
    return g


def vocabulary() -> tw.Graph:
    """A softmax over GPT-2's, which has crashed a compiler."""
    g = tw.Graph()
    g.output("y", tw.softmax(g.input("x", (4, 50257))))
    return g


def _model(make: Callable[[], tw.Graph], precision: str, device: tw.Device) -> None:
    with tw.compile(make(), device=device, precision=precision, cache=False) as program:
        program.run({name: np.zeros(*spec) for name, spec in program.inputs.items()})


def _decoder_steps(packed: bool, device: tw.Device) -> None:
    generate = example()
    with tempfile.TemporaryDirectory() as folder:
        save_decoder(Path(folder), _DECODER)
        weights, bits = generate.weights_in(Path(folder)), 4 if packed else 16
        program = generate.Generator(_DECODER, weights, 1024, "float16", bits, device=device, cache=False).program
        for new, past in ((1, 512), (128, 0)):
            cache = np.zeros((2, 8, past, 64), np.float16)
            program.run({"tokens": np.zeros((1, new), np.int32), "model.layers.0.cache": cache})


def _case(case: Case, device: tw.Device) -> None:
    """Nothing executes, so the case's own verdict means nothing."""
    guarded = tw.Device(GuardedBackend(device._backend, 0), device.index, device._info)
    with np.errstate(all="ignore"), suppress(Failure, Unsupported, tw.InputError):
        case.body(Trial(case.name, guarded))


def workloads() -> Iterator[tuple[str, Workload]]:
    for case in cases(quick=True):
        if not case.name.startswith("runtime/"):
            yield f"quick/{case.name}", partial(_case, case)
    yield "vocabulary", partial(_model, vocabulary, "float32")
    for precision in ("float32", "float16"):
        for batch in (1, 32):
            yield f"resnet50/{precision}/{batch}", partial(_model, partial(resnet50, batch), precision)
        for batch, length in ((1, 128), (8, 512)):
            yield (
                f"transformer/{precision}/{batch}x{length}",
                partial(_model, partial(transformer, batch, length), precision),
            )
    for width, dtype in ((40, "float16"), (64, "float16"), (128, "float16"), (128, "bfloat16")):
        yield f"attention/{dtype}/{width}", partial(_model, partial(attention, width, dtype), "float32")
    yield "decoder/float16", partial(_decoder_steps, False)
    yield "decoder/4-bit", partial(_decoder_steps, True)
