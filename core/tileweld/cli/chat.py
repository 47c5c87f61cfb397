from __future__ import annotations

import math
import sys
from typing import Any

import click

from tileweld.cli import options
from tileweld.cli.output import counted, device_json, device_line, duration, note, printable, say_json
from tileweld.errors import TileweldError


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


def _next_turn() -> str | None:
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()) or line.strip():
            return line.strip() or None


def _show(text: str) -> None:
    click.echo("".join(c if c in "\n\t" else printable(c) for c in text), nl=False)
