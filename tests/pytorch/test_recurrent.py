"""nn.LSTM, nn.GRU and nn.RNN stay whole, and compile once for all lengths."""

import pytest
import torch
from torch import nn

import tileweld as tw
from support.modules import compiled, error, in_float64
from tileweld.compiler import driver

pytestmark = pytest.mark.filterwarnings("ignore:.*(_flat_weights|oneDNN).*")

MODULES = {
    "LSTM": lambda: nn.LSTM(6, 9, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(6, 9, proj_size=5, bias=False),
    "GRU": lambda: nn.GRU(6, 8, 2),
    "RNN": lambda: nn.RNN(6, 7, nonlinearity="relu", bidirectional=True),
}


@pytest.fixture
def compiles(monkeypatch):
    calls, compile = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or compile(*args, **options))
    return calls


def results(model, x):
    return [*map(torch.from_numpy, model.run({"input": x.numpy()}).values())]


@pytest.mark.parametrize("name", MODULES)
def test_an_exported_module_serves_all_lengths(name, compiles):
    module, dims = MODULES[name]().eval(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    with tw.dynamic_steps():
        program = torch.export.export(module, (torch.randn(5, 3, 6),), dynamic_shapes=(dims,))
    assert "tileweld" not in program.graph_module.code
    with tw.load(program) as model:
        for shape in ((5, 3), (7, 4), (2, 19), (33, 2)):
            x = torch.randn(*shape, 6)
            assert error(results(model, x), in_float64(module, x)) < 1e-5
    assert len(compiles) == 2


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2), (torch.float64, 1e-14)]
)
def test_a_plain_export_in_other_types(dtype, tolerance):
    module, x = nn.LSTM(6, 8, 2).eval().to(dtype), torch.randn(9, 3, 6).to(dtype)
    with tw.load(torch.export.export(module, (x,))) as model:
        got = model.run({"input": x.double().numpy()}).values()
    assert error([torch.from_numpy(y.astype("float64")) for y in got], in_float64(module, x)) < tolerance


def test_torch_compile_takes_them_only_where_asked(compiles):
    module = MODULES["LSTM"]().eval()
    function = compiled(module)
    with tw.dynamic_steps():
        for steps in (5, 7, 12, 4):
            x, states = torch.randn(3, steps, 6), tuple(torch.randn(2, 4, 3, 9).unbind())
            assert error(function(x, states), in_float64(module, x, states)) < 1e-5
    assert 1 < len(compiles) <= 3
    assert not torch._dynamo.config.allow_rnn


def test_dropout_between_layers_is_refused():
    program = torch.export.export(nn.GRU(6, 8, 2, dropout=0.5), (torch.randn(5, 3, 6),))
    with pytest.raises(tw.ModelError, match=r"Call eval\(\)"):
        tw.load(program)
