"""torchvision's networks, exported to ONNX, against PyTorch itself. Random weights need no download."""

import copy

import pytest
import torch
import torchvision

import tileweld as tw
from support.onnx_cases import relative_error

pytestmark = pytest.mark.full


@pytest.fixture(scope="module", params=["resnet50", "mobilenet_v2"])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    network, images = getattr(torchvision.models, request.param)(weights=None), torch.randn(8, 3, 224, 224)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.25, 0.75)
                layer.bias.normal_(0.25, 0.25)
                layer.momentum = 1.0
        # Statistics from a real batch keep the signal alive through all layers, so that the logits depend on the image.
        network.train()(images)
        want = copy.deepcopy(network).eval().double()(images[:2].double()).numpy()
    assert relative_error(want[0], want[1]) > 1e-2
    path = tmp_path_factory.mktemp("exported") / f"{request.param}.onnx"
    # Without the exporter's folding, the file keeps its BatchNormalization nodes.
    torch.onnx.export(
        network.eval(),
        (images[:1],),
        str(path),
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}},
        do_constant_folding=False,
        dynamo=False,
    )
    return path, images[:2].numpy(), want


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("precision", "bound"), [(None, 1e-4), ("float16", 3e-2)])
def test_matches_pytorch(exported, batch, precision, bound):
    path, images, want = exported
    feeds = {"image": images[:batch]}
    with tw.load(path, precision=precision) as model:
        assert relative_error(model.run(feeds)["logits"], want[:batch]) < bound
        assert len(model.specialize(feeds).kernels) <= 60
