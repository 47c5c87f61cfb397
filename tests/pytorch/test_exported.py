"""tw.load of what torch.export makes."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import tileweld as tw
from support.modules import error, in_float64


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(50, 16), nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)

    def forward(self, tokens, scale):
        y = self.layer(self.embed(tokens)) * scale
        return y, y.mean(1)


@pytest.fixture(scope="module")
def exported():
    module, length = Tagger().eval(), torch.export.Dim("length", max=40)
    example = torch.randint(50, (2, 6)), torch.randn(16)
    return module, torch.export.export(module, example, dynamic_shapes=({1: length}, None))


@pytest.mark.parametrize("way", ["program", "file", "pickle"])
def test_inputs_by_name_and_outputs_in_order(exported, way, tmp_path):
    module, program = exported
    torch.export.save(program, path := tmp_path / "model.pt2")
    model = tw.load(path if way == "file" else program)
    model = pickle.loads(pickle.dumps(model)) if way == "pickle" else model
    assert list(model.inputs) == ["tokens", "scale"]
    for length in (6, 1, 23):
        tokens, scale = torch.randint(50, (2, length)), torch.randn(16)
        got = model.run({"tokens": tokens.numpy(), "scale": scale.numpy()}).values()
        assert error([*map(torch.from_numpy, got)], in_float64(module, tokens, scale)) < 1e-5
    with pytest.raises(tw.TileweldError, match="40"):
        model.run({"tokens": torch.randint(50, (2, 41)).numpy(), "scale": scale.numpy()})


def test_what_cannot_be_loaded_says_what_to_do(tmp_path):
    with pytest.raises(tw.ModelError, match=r"torch\.export\.export"):
        tw.load(Tagger())
    (path := tmp_path / "broken.pt2").write_bytes(b"PK nothing")
    with pytest.raises(tw.ModelError, match=r"can't read .*broken\.pt2"):
        tw.load(path)

    class Gamma(nn.Module):
        def forward(self, x):
            return x.lgamma()

    with pytest.raises(tw.ModelError, match=r"lacks: aten\.lgamma"):
        tw.load(torch.export.export(Gamma(), (torch.ones(3),)))


def test_importing_tileweld_imports_no_pytorch():
    code = "import sys, tileweld, tileweld.ort; tileweld.load, tileweld.Model; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
