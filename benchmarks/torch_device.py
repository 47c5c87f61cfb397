"""Whole PyTorch programs in float16, on the device "tileweld" and on "cuda", with only that name changed.

    python -m benchmarks.torch_device [--backend NAME] [--compiled] [WORKLOAD ...]
    python -m benchmarks.torch_device [--backend NAME] --start

It needs transformers, torchvision and diffusers. The weights are random. Each time is a median, from Python to result.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import tileweld.torch

PROMPT, NEW_TOKENS = 512, 64
_TURN_SECONDS = 0.1


class Workload(NamedTuple):
    run: Callable[..., Any]
    #: Gives a tensor to compare between the devices.
    check: Callable[[], torch.Tensor]


def _made(make: Callable[[], Any], device: str) -> Any:
    """The same weights for either device. CUDA draws them much faster than the CPU does."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        module = make()
    return module.half().eval().cpu().to(device)


def _compiled(function: Any, device: str) -> Any:
    options = {"backend": "tileweld"} if device == "tileweld" else {"mode": "reduce-overhead"}
    return torch.compile(function, **options)


def _forward(model: Any, device: str, compiled: bool, x: torch.Tensor, pick: Callable[[Any], Any]) -> Workload:
    x, call = x.to(device), _compiled(model, device) if compiled else model

    def run() -> torch.Tensor:
        y = pick(call(x))
        torch.get_device_module(device).synchronize()
        return y

    return Workload(run, run)


def resnet50(device: str, compiled: bool) -> Workload:
    import torchvision

    model = _made(torchvision.models.resnet50, device)
    return _forward(model, device, compiled, torch.randn(32, 3, 224, 224).half() / 8, lambda y: y)


def bert(device: str, compiled: bool) -> Workload:
    import transformers

    model = _made(lambda: transformers.BertModel(transformers.BertConfig()), device)
    return _forward(model, device, compiled, torch.randint(30000, (32, 128)), lambda y: y.last_hidden_state)


def generate(device: str, compiled: bool) -> Workload:
    """64 tokens after 512. Compiled, it has a static cache, with which `transformers` compiles for CUDA by itself."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=16, vocab_size=32000, tie_word_embeddings=True)
    model = _made(lambda: transformers.LlamaForCausalLM(config), device)
    prompt = torch.randint(config.vocab_size, (1, PROMPT)).to(device)
    if compiled and device == "tileweld":
        model.forward = _compiled(model.forward, device)

    def run(count: int = NEW_TOKENS, **options: Any) -> Any:
        options |= {"cache_implementation": "static"} if compiled else {}
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **options)

    def check() -> torch.Tensor:
        return torch.cat(run(output_logits=True, return_dict_in_generate=True).logits[:3])

    return Workload(lambda *count: run(*count).cpu(), check)


def diffusion(device: str, compiled: bool) -> Workload:
    """Stable Diffusion 1.5, from a prompt's embedding to an image of 512×512, in 20 steps with guidance."""
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    unet = _made(lambda: diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768), device)
    vae = _made(
        lambda: diffusers.AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2), device
    )
    scheduler = diffusers.PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, requires_safety_checker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    if compiled:
        pipeline.unet, vae.decode = _compiled(unet, device), _compiled(vae.decode, device)
    shapes = {"prompt_embeds": (1, 77, 768), "negative_prompt_embeds": (1, 77, 768), "latents": (1, 4, 64, 64)}
    given = {name: torch.randn(shape).half().to(device) for name, shape in shapes.items()}

    def run() -> torch.Tensor:
        return pipeline(**given, num_inference_steps=20, output_type="pt").images.cpu()

    return Workload(run, run)


WORKLOADS = {make.__name__: make for make in (generate, diffusion, resnet50, bert)}


def median_seconds(runs: Sequence[Callable[[], Any]], budget: float = 2.0) -> list[float]:
    """They take turns, since a shared host's speed drifts."""
    times, end = [list[float]() for _ in runs], time.perf_counter() + budget
    while len(times[0]) < 3 or time.perf_counter() < end:
        for run, taken in zip(runs, times, strict=True):
            turn_ends = time.perf_counter() + _TURN_SECONDS
            while (began := time.perf_counter()) < turn_ends:
                run()
                taken.append(time.perf_counter() - began)
    return [*map(statistics.median, times)]


def start() -> str:
    """In a new process. With an empty `TILEWELD_CACHE_DIR` it is a cold start, and the next time a warm one."""
    workload, before = generate("tileweld", False), torch.tileweld.stats()
    began = time.perf_counter()
    workload.run(20)
    seconds, after = time.perf_counter() - began, torch.tileweld.stats()
    counts = ", ".join(f"{after[name] - before[name]:,} {name}" for name in after if name != "fallbacks")
    return f"The first 20 tokens took {seconds:.1f} s, with {counts}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--backend")
    parser.add_argument("--compiled", action="store_true", help="with torch.compile, on both devices")
    parser.add_argument("--start", action="store_true", help="time only the first 20 tokens of generate")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    tileweld.torch.configure(given.backend, fallback=False)
    if given.start:
        print(start())
        return
    print(f"The extension is {'' if tileweld.torch.wait_for_extension() else 'not '}in use.\n")
    print("| workload | tileweld, ms | cuda, ms | ratio | error |\n|---|---:|---:|---:|---:|")
    for name in given.workloads or WORKLOADS:
        with torch.no_grad():
            workloads = [WORKLOADS[name](device, given.compiled) for device in ("tileweld", "cuda")]
            results = [workload.check().float().cpu() for workload in workloads]
            for workload in workloads * 3:
                workload.run()
            times = [1e3 * seconds for seconds in median_seconds([workload.run for workload in workloads])]
        error = (results[0] - results[1]).norm() / results[1].norm()
        print(f"| {name} | {times[0]:,.2f} | {times[1]:,.2f} | {times[0] / times[1]:.2f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
