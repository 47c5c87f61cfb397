"""The device behaves as "cuda" does."""

import copy
import gc
import io
import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tileweld
import tileweld.torch
from support.architectures import _DECODER

DEVICE = torch.device("tileweld", 0)


def same(got, want, **tolerances):
    assert got.device == DEVICE
    assert_close(got.cpu(), want, **tolerances)


def on_both(function):
    """It takes a device, and makes its random numbers on the CPU."""
    results = []
    for device in ("tileweld", "cpu"):
        torch.manual_seed(0)
        results.append(function(device))
    assert_close(*results, check_device=False)


FACTORIES = {
    "zeros": lambda **to: torch.zeros(2, 3, **to),
    "full": lambda **to: torch.full((3,), 7, **to),
    "arange": lambda **to: torch.arange(1, 3, 0.5, **to),
    "linspace": lambda **to: torch.linspace(-1, 2, 7, **to),
    "eye": lambda **to: torch.eye(2, 3, dtype=torch.bool, **to),
    "tensor": lambda **to: torch.tensor([[1, 2**40]], **to),
    "as_tensor": lambda **to: torch.as_tensor(np.arange(3.0), **to),
    "like": lambda **to: torch.ones_like(torch.empty(2, 3, **to).t()),
    "new": lambda **to: torch.empty(0, **to).new_tensor([1.5, 2]),
    "nothing": lambda **to: torch.ones(0, 3, **to),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_factories(name):
    make = FACTORIES[name]
    want = make()
    same(make(device="tileweld"), want, check_stride=True)
    with torch.device("tileweld"):
        got = make()
    same(got, want)


def test_a_default_device():
    torch.set_default_device("tileweld")
    try:
        layer, x = nn.Linear(3, 2), torch.randn(4, 3)
        y, text = layer(x), str(x)
        y.cpu(), x.double().exp().tolist(), x[x > 0].tolist(), copy.deepcopy(x)
    finally:
        torch.set_default_device(None)
    same(y, layer.cpu()(x.cpu()))
    assert text == str(x)


@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16", "double", "long", "int", "uint8", "bool", "cfloat"])
def test_moving_and_reading(dtype):
    x = (torch.rand(3, 5) * 100).to(getattr(torch, dtype)).t()
    there = x.to("tileweld", non_blocking=True)
    same(there, x, check_stride=True, rtol=0, atol=0)
    assert there.to("tileweld") is there and there.is_tileweld and not there.is_cpu
    assert there.tolist() == x.tolist() and there[2, 1].item() == x[2, 1].item()
    assert str(there).replace("device='tileweld:0'", "").split("]]")[0] == str(x).split("]]")[0]
    assert "device='tileweld:0'" in str(there)


def test_a_copy_shares_nothing_with_its_source():
    x = torch.arange(4.0)
    there = x.to("tileweld")
    x.zero_(), there.cpu().zero_(), there.clone().zero_(), there.double().cpu().zero_()
    assert there.tolist() == [0, 1, 2, 3]


def test_devices_do_not_mix():
    x = torch.ones(3, device="tileweld")
    same(x * torch.tensor(2.0), torch.full((3,), 2.0))
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        x.numpy()
    with pytest.raises(RuntimeError, match="no tileweld:1"):
        x.to("tileweld:1")


def test_out():
    def program(device):
        x, grown, table = torch.randn(3, 4).to(device), torch.empty(0, device=device), torch.zeros(4, 3, device=device)
        assert torch.add(x, 1, out=grown) is grown
        torch.sum(x, 1, out=table[2])
        return grown, table, torch.max(x, 0, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64)))

    on_both(program)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype):
    layer, x = nn.Linear(8, 5), torch.randn(3, 8)
    want, layer = layer(x), layer.to("tileweld")
    with torch.autocast("tileweld", dtype):
        y = layer(x.to("tileweld"))
        assert (y.dtype, y.relu().dtype, y.softmax(1).dtype, y.sum().dtype) == (dtype, dtype, *[torch.float32] * 2)
        assert (x @ x.t()).dtype == torch.float32
        with torch.autocast("tileweld", enabled=False):
            assert layer(x.to("tileweld")).dtype == torch.float32
    same(y, want.to(dtype), atol=4 * torch.finfo(dtype).eps, rtol=0)


def test_seeds():
    def draw(**options):
        return torch.rand(5, device="tileweld", **options).tolist()

    torch.manual_seed(3)
    first, state, host_state = draw(), torch.tileweld.get_rng_state(), torch.get_rng_state()
    with torch.random.fork_rng(device_type="tileweld"):
        second = draw()
    assert draw() == second != first
    torch.tileweld.set_rng_state(state)
    assert draw() == second and torch.equal(torch.get_rng_state(), host_state)
    torch.tileweld.manual_seed(3)
    assert draw() == first

    generator = torch.Generator("tileweld").manual_seed(4)
    twins = copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator.clone_state()
    own = draw(generator=generator)
    assert all(twin.device == DEVICE and draw(generator=twin) == own for twin in twins)
    assert draw(generator=generator) != own and draw() == second
    assert all(isinstance(x, torch.Generator) for x in (generator, torch.Generator(), torch.default_generator))


def reloaded(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, lambda x: reloaded(x, weights_only=False)])
def test_copies_keep_their_aliases(duplicate):
    want = torch.randn(3, 4)
    x = want.to("tileweld") + 0
    whole, row = duplicate([x, x[1]])
    row.zero_()
    same(x, want)
    same(whole, want.index_fill(0, torch.tensor(1), 0))


def test_saving_and_loading(tmp_path):
    want, path = {"a": torch.randn(3, 4).t(), "b": torch.arange(3), "c": torch.randn(2).bfloat16()}, tmp_path / "x"
    there = {name: x.to("tileweld") for name, x in want.items()}
    torch.save(there, path)
    assert_close(torch.load(path, map_location="cpu"), want)
    loaded = [torch.load(path, mmap=True), pickle.loads(pickle.dumps(there)), reloaded(want, map_location="tileweld")]
    safetensors.torch.save_file({name: x.contiguous() for name, x in there.items()}, path)
    loaded.append(safetensors.torch.load_file(path, device="tileweld"))
    for each in loaded:
        for name, x in want.items():
            same(each[name], x)


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_loading_a_state_after_a_run(assign):
    first, second, x = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3), torch.randn(1, 3, 5, 6)
    model = copy.deepcopy(first).to("tileweld")
    same(model(x.to("tileweld")), first(x))
    assert_close(reloaded(model.state_dict()), first.state_dict(), check_device=False)
    model.load_state_dict((copy.deepcopy(second).to("tileweld") if assign else second).state_dict(), assign=assign)
    same(model(x.to("tileweld")), second(x))


def test_moving_a_model_keeps_its_parameters():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    for device in (DEVICE, torch.device("cpu")):
        model.to(device)
        assert model[0].weight is model[1].weight is weight and weight.device == device


@pytest.mark.parametrize("device_map", ["tileweld", {"": 0}])
def test_pretrained_models_load_and_save(device_map, tmp_path):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER, tie_word_embeddings=True))
    model.save_pretrained(tmp_path / "first")
    there = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "first", device_map=device_map)
    assert {x.device for x in (*there.parameters(), *there.buffers())} == {DEVICE}
    assert there.lm_head.weight is there.model.embed_tokens.weight
    there.save_pretrained(tmp_path / "second")
    assert_close(*(safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("first", "second")))


def test_accelerate_offloads_layers():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(2, 3)
    want = model(x)
    assert_close(accelerate.cpu_offload(model, DEVICE)(x.to(DEVICE)).cpu(), want)


def test_inference_mode():
    def program(device):
        layer, outside = nn.Linear(4, 4).to(device), torch.randn(3, 4).to(device)
        with torch.inference_mode():
            y = layer(outside)
            y[1:, 2] += 1
            outside.mul_(2)
            assert y.is_inference()
        return y + 1, outside

    on_both(program)


def test_threads():
    layer, inputs = nn.Linear(4, 4).requires_grad_(False), torch.randn(24, 3, 4)
    there = copy.deepcopy(layer).to("tileweld")
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda x: there(x.to("tileweld")).relu_().cpu(), inputs)]
    assert_close(torch.stack(results), layer(inputs).relu())


def test_a_loader_that_pins_memory():
    data = torch.randn(6, 3)
    batches = [x.to("tileweld", non_blocking=True) for x in torch.utils.data.DataLoader(data, 4, pin_memory=True)]
    same(torch.cat(batches), data)


def test_it_is_the_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True).type == "tileweld"
    assert torch.get_device_module() is torch.tileweld and torch.accelerator.device_count() == 1
    before, start, end = torch.accelerator.memory_allocated(), *(torch.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.tileweld.stream(stream := torch.tileweld.Stream()):
        x = torch.ones(1000, device="tileweld")
    torch.tileweld.current_stream().wait_stream(stream)
    end.record(), end.synchronize(), torch.accelerator.synchronize()
    assert start.elapsed_time(end) > 0
    assert torch.accelerator.max_memory_allocated() >= torch.accelerator.memory_allocated() == before + x.nbytes


def test_only_the_fallback_can_change_later():
    torch.ones(1, device="tileweld")
    with pytest.raises(tileweld.TileweldError, match="before the first"):
        tileweld.torch.configure(precision="float16")
    with pytest.raises(tileweld.TileweldError, match="precision must"):
        tileweld.torch.configure(precision="half")


def test_stats_count_bytes():
    before = torch.tileweld.stats()
    torch.ones(100).to("tileweld").cpu()
    assert torch.tileweld.stats() == before | {way: before[way] + 400 for way in ("bytes_to_device", "bytes_to_host")}


@torch.library.custom_op("semantics::twice", mutates_args=(), device_types="cpu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_a_fallback_warns_once_or_raises(caplog):
    x = torch.randn(3)
    with pytest.raises(NotImplementedError, match=r"lacks semantics\.twice"):
        twice(x.to("tileweld"))
    tileweld.torch.configure(fallback=True)
    with caplog.at_level(logging.WARNING, "tileweld"):
        same(twice(twice(x.to("tileweld"))), 4 * x)
    assert caplog.text.count("semantics.twice") == 1 and torch.tileweld.stats()["fallbacks"]["semantics.twice"] == 2


def test_compiling_with_no_backend_uses_tileweld():
    x = torch.randn(5)
    same(torch.compile(lambda x: x.sin() * 2)(x.to("tileweld")), x.sin() * 2)


@torch.no_grad()
def test_an_encoder_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    want = model(x, src_key_padding_mask=padding)
    got = model.to(DEVICE)(x.to(DEVICE), src_key_padding_mask=padding.to(DEVICE))
    assert_close(got.cpu()[~padding], want[~padding])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_and_their_gradients(kind):
    def program(device):
        layer, sequences = kind(3, 4).to(device), [torch.randn(length, 3).to(device) for length in (2, 1)]
        y = layer(nn.utils.rnn.pack_sequence(sequences))[0].data
        return y, torch.autograd.grad(y.sum(), layer.weight_hh_l0)

    on_both(program)


@pytest.mark.parametrize("ends", [[0, 9, 9, 13], [1, 2, 3, 11], [0, 1, 1, 3]])
def test_grouped_products(ends):
    x, weights = torch.randn(ends[-1], 8), torch.randn(4, 12, 8).mT
    want = torch.cat([rows @ each for rows, each in zip(x.tensor_split(ends[:-1]), weights, strict=True)])
    offsets = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    same(functional.grouped_mm(x.to(DEVICE), weights.to(DEVICE), offs=offsets), want)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_counting_the_tokens_of_each_expert(dtype):
    x = torch.randint(-2, 12, (70,))
    same(x.to(DEVICE, dtype).histc(7, 0, 6), x.float().histc(7, 0, 6).to(dtype))


def test_an_operand_dies_with_no_collection():
    """Otherwise it would be a result of some steps and not of others, and each kind would compile."""
    gc.disable()
    try:
        x = torch.empty(3, 17, 2, device=DEVICE)
        weak, _ = weakref.ref(x), (x * 5, x + torch.tensor(2.0), x.double())
        del x
        assert weak() is None
    finally:
        gc.enable()
