from __future__ import annotations

import gc
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from tileweld.cli import options
from tileweld.cli.output import counted, device_json, device_line, duration, note, printable, say_json
from tileweld.errors import TileweldError
from tileweld.runtime.selection import warm_up

#: `transformers` imports these wherever they are installed, which takes seconds. Only a model of images needs the last.
_UNUSED, _FOR_IMAGES = ("sklearn", "scipy", "librosa", "torchaudio"), ("torchvision", "PIL")


@click.command("chat")
@click.argument("model")
@click.argument("prompt", required=False)
@options.backend
@options.device
@options.precision
@click.option("--bits", type=click.Choice(("4", "8")), help="Pack the weights as they load.")
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--tokens", type=click.IntRange(1), help="The most in one answer. Default: the model's, or 1,024.")
@click.option("--temperature", type=click.FloatRange(0), help="0 takes the likeliest token. Default: the model's.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="Makes sampling repeatable.")
@options.as_json
def command(
    model: str,
    prompt: str | None,
    backend: str | None,
    device: str | None,
    precision: str | None,
    bits: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Chats with a language model: a name on Hugging Face, a folder, a GGUF file, or OWNER/REPOSITORY/FILE.gguf.

    Without a PROMPT, each line of input is a turn.
    """
    if not math.isfinite(settings["temperature"] or 0):
        raise click.BadParameter("it must be a finite number", param_hint="--temperature")
    warm_up(backend, device)
    with _starting_quickly(_UNUSED + _FOR_IMAGES * model.endswith(".gguf")):
        try:
            from tileweld.torch import configure, conversation
            from tileweld.torch.settings import settings as chosen
        except ImportError as error:
            raise TileweldError(f'This needs the extra "chat": pip install ".[chat]". {error}') from None
        configure(backend, device, precision)
        note(device_line(chosen.device))
        chat = conversation.Conversation(*conversation.load(model, int(bits or 0)), **settings)
    turns = [prompt] if prompt is not None else iter(_next_turn, None)
    if as_json:
        answers = [chat.answer(turn, lambda _: None)._asdict() for turn in turns]
        return say_json({"device": device_json(chosen.device), "answers": answers})
    for turn in turns:
        _, tokens, first, rate = chat.answer(turn, _show)
        click.echo()
        speed = f", and then {rate:.1f} tokens a second" if rate else ""
        note(f"{counted(tokens, 'token')}: the first after {duration(first)}{speed}")


@contextmanager
def _starting_quickly(unused: Sequence[str]) -> Iterator[None]:
    """Hides those packages, and keeps the garbage collector from walking all the new modules again and again."""
    hidden: dict[str, Any] = dict.fromkeys(name for name in unused if name not in sys.modules)
    sys.modules.update(hidden)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


def _next_turn() -> str | None:
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()) or line.strip():
            return line.strip() or None


def _show(text: str) -> None:
    click.echo("".join(c if c in "\n\t" else printable(c) for c in text), nl=False)
