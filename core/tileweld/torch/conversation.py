"""A chat with a model of `transformers` on the device."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jinja2
import torch
import transformers

from tileweld.errors import InputError, ModelError
from tileweld.torch import decoding, gguf
from tileweld.torch.capturing import Replayer
from tileweld.torch.quantizing import quantize
from tileweld.torch.settings import NAME

_USUAL_TOKENS = 1024
_ANSWER = "an answer"


def load(name: str, bits: int) -> tuple[Any, Any]:
    """The model and its tokenizer. With `bits`, any weights that aren't packed yet become so."""
    with gguf.reported(f"Can't load {name}"):
        if Path(name).is_file() or name.endswith(".gguf"):
            model, tokenizer = gguf.load_with_tokenizer(_file(name), torch.float32)
            tokenizer.clean_up_tokenization_spaces = False
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            options = {"dtype": "auto", "device_map": None if bits else NAME, "trust_remote_code": False}
            model, report = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
            if missing := report["missing_keys"]:
                raise ModelError(f"{name} has no weights for {min(missing)}")
    if not tokenizer.chat_template:
        raise ModelError(f"{name} has no chat template. Choose a model that is tuned to follow instructions")
    usual = model.generation_config.eos_token_id
    ends = [usual] if isinstance(usual, int) else usual or []
    model.generation_config.eos_token_id = [*{*ends, *_end_of_turn(tokenizer)}] or None
    if bits:
        quantize(model, bits)
    return model, tokenizer


def _context(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _end_of_turn(tokenizer: Any) -> list[int]:
    """The token with which the template closes an answer, if any. A GGUF file may name only the end of a text."""
    messages = [{"role": "user", "content": "question"}, {"role": "assistant", "content": _ANSWER}]
    found = rest = ""
    with gguf.reported("The model's template fails"), suppress(jinja2.TemplateError):  # It may want a system prompt.
        _, found, rest = tokenizer.apply_chat_template(messages, tokenize=False).rpartition(_ANSWER)
    added = tokenizer.get_added_vocab().items() if found else ()
    return [token for text, token in added if text.strip() and rest.lstrip().startswith(text)]


def _file(name: str) -> Path:
    """A name that isn't on this machine may be an owner's repository, and a file in that."""
    path = Path(name)
    if path.is_absolute() or len(path.parts) < 3 or Path(path.parts[0]).exists():
        return path
    repository, wanted = "/".join(path.parts[:2]), gguf.shards(Path(*path.parts[2:]))
    first, *_ = (huggingface_hub.hf_hub_download(repository, each.as_posix()) for each in wanted)
    return Path(first)


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds_to_first: float
    #: Of those after the first.
    tokens_per_second: float | None


class Conversation:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        system: str | None,
        tokens: int | None,
        temperature: float | None,
        seed: int | None,
    ) -> None:
        """None leaves a setting to the model."""
        self._model, self._tokenizer = model, tokenizer
        self._replayer = Replayer() if decoding.suits(model) else None
        self._messages = [{"role": "system", "content": system}] if system else []
        self._tokens = tokens or model.generation_config.max_new_tokens or _USUAL_TOKENS
        self._sampling: dict[str, Any] = {} if temperature is None else {"do_sample": temperature > 0}
        self._sampling |= {"temperature": temperature} if temperature else {}
        self._sampling["num_beams"] = 1  # A search can't stream.
        torch.seed() if seed is None else torch.manual_seed(seed)

    def answer(self, text: str, show: Callable[[str], None]) -> Answer:
        if any("\ud800" <= c <= "\udfff" for c in text):
            raise InputError(f"The input isn't in the locale's encoding: {text!a}")
        self._messages.append({"role": "user", "content": text})
        try:
            prompt = self._tokenizer.apply_chat_template(
                self._messages, add_generation_prompt=True, return_tensors="pt"
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's template refuses the conversation: {error}") from None
        length = prompt["input_ids"].shape[1]
        context = _context(self._model) or length + self._tokens
        if length >= context:
            raise InputError(f"The conversation has {length:,} tokens, which fills the model's context of {context:,}")
        streamer, most = _Streamer(self._tokenizer, show), min(self._tokens, context - length)
        options = {**self._sampling, "max_new_tokens": most, "streamer": streamer}
        if self._replayer is not None:
            options |= {"custom_generate": decoding.decode, "stream": streamer, "replayer": self._replayer}
        made = self._model.generate(**prompt.to(NAME), **options)
        answer = self._tokenizer.decode(made[0].cpu()[length:], skip_special_tokens=True)
        self._messages.append({"role": "assistant", "content": answer})
        start, first, *later = streamer.times
        return Answer(answer, 1 + len(later), first - start, len(later) / (later[-1] - first) if later else None)


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        #: When the prompt came, and then each token.
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)
