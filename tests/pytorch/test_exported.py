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


def test_a_file_that_the_cache_knows_is_not_read_by_pytorch(exported, tmp_path, monkeypatch):
    module, program = exported
    torch.export.save(program, path := tmp_path / "model.pt2")
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path / "cache"))
    for lengths in ((6, 9), (6, 23, 4)):
        with tw.load(path, "vulkan-direct") as model:
            for length in lengths:
                tokens, scale = torch.randint(50, (2, length)), torch.randn(16)
                got = model.run({"tokens": tokens.numpy(), "scale": scale.numpy()}).values()
                assert error([*map(torch.from_numpy, got)], in_float64(module, tokens, scale)) < 1e-5
        monkeypatch.setattr(torch.export, "load", None)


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


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, *rest, named):
        return self.function(x, rest[0], named["z"])


AUTO, N = torch.export.Dim.AUTO, torch.export.Dim("n", max=50)
GUARDED = {
    "parity": (lambda x, y, z: x * (2 if x.shape[0] % 2 == 0 else 3), (AUTO,) * 3, (8, 5, 5), (7, 4, 4)),
    "order": (lambda x, y, z: y * (2 if x.shape[0] > y.shape[0] else 3), (AUTO,) * 3, (9, 8, 2), (5, 9, 2)),
    "keyword": (lambda x, y, z: z * (2 if max(z.shape[0], 3) != 9 else 3), (AUTO,) * 3, (3, 3, 7), (6, 4, 9)),
    "shared": (lambda x, y, z: z * y.shape[0], (AUTO, N, N), (3, 9, 9), (3, 9, 8)),
    "derived": (lambda x, y, z: x * y.shape[0], (2 * N, AUTO, N + 1), (10, 3, 6), (10, 3, 7)),
    "odd": (lambda x, y, z: x * y.shape[0], (2 * N, AUTO, AUTO), (10, 6, 3), (11, 6, 3)),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", GUARDED)
def test_sizes_that_the_export_does_not_hold_for_are_refused(name, strict, tmp_path):
    function, (a, b, c), good, bad = GUARDED[name]
    x, y, z = map(torch.randn, (6, 4, 4))
    shapes = {"x": {0: a}, "rest": ({0: b},), "named": {"z": {0: c}}}
    program = torch.export.export(Function(function), (x, y), {"named": {"z": z}}, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, path := tmp_path / "model.pt2")
    # PyTorch can't decompose a loaded program whose Dims both derive from a third.
    model = tw.load(path if strict and name != "derived" else program)
    for lengths in ((6, 4, 4), good):
        inputs = [*map(torch.randn, lengths)]
        (got,) = model.run(dict(zip(model.inputs, inputs, strict=True))).values()
        torch.testing.assert_close(torch.from_numpy(got), function(*inputs))
    with pytest.raises(tw.ModelError, match="exported for sizes where"):
        model.run(dict(zip(model.inputs, map(torch.randn, bad), strict=True)))


def test_a_guard_from_a_file_is_never_executed(exported, monkeypatch):
    monkeypatch.setattr(exported[1], "_guards_code", ["print('ran') is None"])
    with pytest.raises(tw.ModelError, match="can't check"):
        tw.load(exported[1])


def test_what_cannot_be_loaded_says_what_to_do(tmp_path):
    with pytest.raises(tw.ModelError, match=r"torch\.export\.export"):
        tw.load(Tagger())
    (path := tmp_path / "broken.pt2").write_bytes(b"PK nothing")
    with pytest.raises(tw.ModelError, match=r"can't read .*broken\.pt2"):
        tw.load(path)

    class Gamma(nn.Module):
        def forward(self, x):
            return torch.special.airy_ai(x)

    with pytest.raises(tw.ModelError, match=r"lacks: aten\.special_airy_ai"):
        tw.load(torch.export.export(Gamma(), (torch.ones(3),)))


def test_importing_tileweld_imports_no_pytorch():
    code = "import sys, tileweld, tileweld.ort; tileweld.load, tileweld.Model; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
