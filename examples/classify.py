"""Names what a photograph shows, with the pretrained microsoft/resnet-50 built through the graph API.

python examples/classify.py photo.jpg --backend opencl
"""

import argparse
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from model_folder import BOOKKEEPING, Fields, any_value, settings, weights_in

import tileweld as tw

MODEL = "microsoft/resnet-50"
SIZE = 224
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DEPTHS = [3, 4, 6, 3]
#: What the example implements of config.json and preprocessor_config.json.
CONFIG: Fields = {
    **BOOKKEEPING,
    **any_value("embedding_size hidden_sizes out_features out_indices stage_names"),
    "model_type": ("resnet",),
    "layer_type": ("bottleneck",),
    "depths": (DEPTHS,),
    "hidden_act": ("relu",),
    "num_channels": (3,),
    "downsample_in_*": (False,),
    "problem_type": ("single_label_classification",),
}
PREPROCESSOR: Fields = {
    **BOOKKEEPING,
    "*_type": ("ConvNextFeatureExtractor", "ConvNextImageProcessor", "ConvNextImageProcessorFast"),
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), (True,)),
    "size": (SIZE, {"shortest_edge": SIZE}),
    "crop_pct": (SIZE / 256,),
    "resample": (3,),  # Bicubic.
    "rescale_factor": (1 / 255,),
    "image_mean": (MEAN,),
    "image_std": (STD,),
}


def download() -> Path:
    """Hugging Face is asked only once."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in ("config.json", "model.safetensors"):
        cached = try_to_load_from_cache(MODEL, name)
        path = cached if isinstance(cached, str) else hf_hub_download(MODEL, name)
    return Path(path).parent


def load_pretrained(folder: Path | None = None) -> tuple[Mapping[str, np.ndarray], list[str]]:
    """The weights and the class names: from a folder, or else from Hugging Face."""
    folder = folder or download()
    labels = settings(folder / "config.json", required=True).check(CONFIG)["id2label"]
    settings(folder / "preprocessor_config.json").check(PREPROCESSOR)
    return weights_in(folder), [labels[str(number)] for number in range(len(labels))]


def resnet50(weights: Mapping[str, np.ndarray], batch: int = 1, size: int = SIZE) -> tw.Graph:
    """From "image" (NHWC, normalized) to "logits"."""
    graph = tw.Graph()

    def conv(x: tw.Tensor, name: str, stride: int = 1) -> tw.Tensor:
        """A convolution and its batch norm, which the compiler folds into the weights."""
        oihw = graph.constant(weights[f"{name}.convolution.weight"], name=name)
        x = tw.conv2d(x, tw.permute(oihw, (0, 2, 3, 1)), stride=stride, padding=oihw.shape[2] // 2)
        scale, bias, mean, variance = (
            weights[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) * (scale / np.sqrt(variance + 1e-5)) + bias

    def bottleneck(x: tw.Tensor, name: str, stride: int) -> tw.Tensor:
        y = tw.relu(conv(x, f"{name}.layer.0"))
        y = tw.relu(conv(y, f"{name}.layer.1", stride))
        y = conv(y, f"{name}.layer.2")
        return tw.relu(y + (x if x.shape == y.shape else conv(x, f"{name}.shortcut", stride)))

    x = graph.input("image", (batch, size, size, 3), "float32")
    x = tw.max_pool(tw.relu(conv(x, "resnet.embedder.embedder", stride=2)), 3, stride=2, padding=1)
    for stage, depth in enumerate(DEPTHS):
        for layer in range(depth):
            x = bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{layer}", 2 if stage and not layer else 1)
    graph.output("logits", tw.mean(x, (1, 2)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"])
    return graph


def preprocess(photo: Path) -> np.ndarray:
    """As the model was evaluated: the shorter side scaled to 256, and the middle cut out and normalized."""
    from PIL import Image, ImageOps

    with Image.open(photo) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):
        # Converting 16-bit grey to RGB would clip it instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    side = min(image.size) * SIZE / 256
    left, top = (image.width - side) / 2, (image.height - side) / 2
    middle = image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return (np.asarray(middle, np.float32)[None] / 255 - np.float32(MEAN)) / np.float32(STD)


def sample_photo() -> Path:
    """scikit-image's cat."""
    import skimage.data

    return Path(skimage.data.data_dir, "chelsea.png")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="an image file; by default scikit-image's cat")
    parser.add_argument("--backend", help="a backend, or auto")
    parser.add_argument("--device", help="an index, or part of a name")
    parser.add_argument("--precision", choices=("float32", "float16"), help="how weights and activations are stored")
    parser.add_argument("--tune", nargs="?", const="rapid", default="off", help="rapid, normal or exhaustive")
    parser.add_argument("--weights", type=Path, help="a folder with model.safetensors and config.json")
    parser.add_argument("--check", action="store_true", help="compare the logits with the NumPy reference")
    args = parser.parse_args(arguments)

    feeds = {"image": preprocess(args.photo or sample_photo())}
    weights, labels = load_pretrained(args.weights)
    graph = resnet50(weights)
    start = time.perf_counter()
    with tw.compile(graph, args.backend, device=args.device, precision=args.precision, tune=args.tune) as program:
        logits = program.run(feeds)["logits"][0]
        first = time.perf_counter()
        program.run(feeds)
        second = time.perf_counter()
        print(f"Device: {program.device}")
        print(f"Kernels: {len(program.kernels)}")
        print(f"First result: {first - start:.2f} s; second run: {(second - first) * 1e3:.1f} ms")

    odds = np.exp(logits - logits.max())
    for number in np.argsort(-logits)[:5]:
        print(f"{odds[number] / odds.sum():7.2%}  {labels[number]}")
    if not args.check:
        return 0
    want = tw.reference(graph, feeds)["logits"][0]
    error = np.linalg.norm(logits - want) / np.linalg.norm(want)
    right = logits.argmax() == want.argmax() and error <= (2e-2 if args.precision == "float16" else 1e-4)
    print(f"Check: {'passed' if right else 'FAILED'}, with a relative error of {error:.1e}")
    return 0 if right else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Install what the examples need with: pip install 'tileweld[examples]'")
    except (tw.TileweldError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
