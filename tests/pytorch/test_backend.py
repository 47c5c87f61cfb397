"""torch.compile(backend="tileweld"), against eager PyTorch in float64."""

import copy
import gc
import logging
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tileweld as tw
from support.modules import compiled, error, in_float64
from tileweld import api
from tileweld.model import programs as loading


def mlp():
    return nn.Sequential(nn.Linear(13, 37), nn.LayerNorm(37), nn.GELU(), nn.Linear(37, 5)).eval()


@pytest.fixture
def programs(monkeypatch):
    """Those that get compiled."""
    made, original = [], loading.program_of
    monkeypatch.setattr(loading, "program_of", lambda *args, **kw: made.append(original(*args, **kw)) or made[-1])
    return made


@pytest.mark.parametrize("name", ["opencl", "vulkan-direct"])
def test_options_are_those_of_compile(name, programs):
    module, x = mlp(), torch.randn(3, 13)
    assert 1e-5 < error(compiled(module, backend=name, precision="float16")(x), in_float64(module, x)) < 5e-3
    assert [program.device.backend for program in programs] == [name]
    with pytest.raises(Exception, match="There is no option 'speed'"):
        compiled(mlp(), speed=11)(x)


def test_weights_are_uploaded_once_and_again_when_they_change(programs):
    module, x = mlp(), torch.randn(3, 13)
    fast = compiled(module)
    edits = (
        lambda: None,
        lambda: module.load_state_dict(mlp().state_dict()),
        lambda: module[0].weight[20, 7].add_(3),
        lambda: module[3].weight.data.mul_(2),
        lambda: setattr(module[3], "bias", nn.Parameter(torch.randn(5))),
    )
    for count, edit in enumerate(edits, 1):
        with torch.no_grad():
            edit()
        for _ in range(2):
            assert error(fast(x), in_float64(module, x)) < 1e-5
        assert len(programs) == count


def test_a_weight_that_changes_with_every_call_stops_compiling(programs):
    module, x = mlp(), torch.randn(3, 13)
    fast = compiled(module)
    for _ in range(14):
        with torch.no_grad():
            module[0].bias.add_(torch.randn(37))
        assert error(fast(x), in_float64(module, x)) < 1e-5
    assert len(programs) <= 9


def test_two_modules_of_one_class_keep_their_own_weights(programs):
    modules, x = [mlp(), mlp()], torch.randn(3, 13)
    pairs = [(module, compiled(module)) for module in modules]
    for module, fast in pairs * 2:
        assert error(fast(x), in_float64(module, x)) < 1e-5
    assert len(programs) == 2


def test_changing_lengths_become_dims(programs):
    module = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval()
    fast = compiled(module)
    for length in (5, 9, 11, 10, 13, 7, 12, 14, 15):
        x = torch.randn(2, length, 32)
        assert error(fast(x), in_float64(module, x)) < 1e-5
    assert len(programs) <= 4
    assert any("attention" in kernel.name for kernel in programs[-1].kernels)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_narrow_modules(dtype, bound):
    module, x = mlp().to(dtype), torch.randn(7, 13).to(dtype)
    got = compiled(module)(x)
    assert got.dtype == dtype and error(got, in_float64(module, x)) < bound


def test_an_operator_that_is_lacking_runs_in_pytorch_with_one_warning(caplog):
    def function(x):
        return torch.special.airy_ai(torch.special.airy_ai(x.exp() + 3) * 2) + x

    x = torch.randn(5, 7)
    with caplog.at_level(logging.WARNING, "tileweld"):
        fast = compiled(function, fallback=True)
        assert max(error(fast(x), in_float64(function, x)) for _ in range(2)) < 1e-5
    assert ["airy_ai" in message for message in caplog.messages if "lacks" in message] == [True]
    with pytest.raises(Exception, match=r"lacks: aten\.special_airy_ai"):
        compiled(function)(x)


def test_backward_raises():
    y = compiled(mlp())(torch.randn(3, 13))
    with pytest.raises(tw.TileweldError, match="computes no gradients"):
        y.sum().backward()
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_buffers_and_inputs_that_are_written_stay_written(mode):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.mul_(2).sum(0)
            return (x * self.total).T

    module = Counting()
    eager, fast = copy.deepcopy(module), compiled(module)
    with mode():
        for _ in range(3):
            x = torch.randn(3, 4)
            twin = x.clone()
            got, want = fast(x), eager(twin)
            assert error([got, x, module.total], [want, twin, eager.total]) < 1e-6 and got.stride() == want.stride()


def test_a_bad_index_is_an_error():
    with pytest.raises(tw.InputError, match="out of range"):
        compiled(nn.Embedding(10, 4))(torch.tensor([3, 10]))


def test_a_dropped_module_frees_its_programs(programs):
    compiled(mlp())(torch.randn(3, 13))
    program = weakref.ref(programs.pop())
    for _ in range(2):
        gc.collect()
    assert program() is None


def test_pytorch_takes_a_device_array():
    x = np.random.default_rng(0).standard_normal((3, 5), np.float32)
    assert torch.equal(torch.from_dlpack(api.select(None, None).upload(x)), torch.from_numpy(x))
