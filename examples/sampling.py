"""Chooses the next token from a model's logits, as its generation_config.json asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from model_folder import BOOKKEEPING, Fields, Settings, any_value, settings

#: The fields of generation_config.json. Older models have them in config.json.
GENERATION: Fields = {
    **BOOKKEEPING,
    **any_value("""
        do_sample temperature top_k top_p min_p repetition_penalty suppress_tokens begin_suppress_tokens
        max_length max_new_tokens eos_token_id bos_token_id pad_token_id decoder_start_token_id
    """),
    # These serve beam search, speed or further outputs.
    **any_value("""
        length_penalty early_stopping renormalize_logits *assistant* target_lookbehind compile_config disable_compile
        output_scores output_logits return_dict_in_generate
    """),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "*no_repeat_ngram_size", "*_cutoff", "diversity_penalty"), (0,)),
    "encoder_repetition_penalty": (1,),
    "remove_invalid_values": (False,),
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window"),
}


def generation_in(folder: Path, known: Fields = GENERATION) -> Settings:
    """The fields that aren't null. config.json, which the caller checks, counts only if it is alone."""
    path = folder / "generation_config.json"
    found = settings(path).check(known) if path.exists() else settings(folder / "config.json")
    return Settings(found.file, {name: value for name, value in found.items() if value is not None})


def end_tokens(generation: Settings) -> list[int]:
    return np.ravel(generation.get("eos_token_id", [])).tolist()


@dataclass(frozen=True)
class Sampler:
    """The names, the order of the steps, and the defaults are those of transformers. A temperature of 0 is greedy."""

    repetition_penalty: float = 1.0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def __post_init__(self) -> None:
        for name in ("repetition_penalty", "temperature", "top_k", "top_p", "min_p"):
            if not isinstance(getattr(self, name), int | float):
                raise ValueError(f"{name} must be a number, not {getattr(self, name)!r}")
        ranges = {
            "repetition_penalty": self.repetition_penalty > 0,
            "temperature": self.temperature >= 0,
            "top_k": self.top_k >= 0,
            "top_p": 0 <= self.top_p <= 1,
            "min_p": 0 <= self.min_p <= 1,
        }
        for name, is_in_range in ranges.items():
            if not is_in_range:
                raise ValueError(f"{name} can't be {getattr(self, name)}")

    @classmethod
    def of(cls, generation: Mapping[str, Any], temperature: float | None = None, seed: int | None = None) -> "Sampler":
        if temperature is None:
            temperature = generation.get("temperature", 1.0) if generation.get("do_sample") else 0.0
        given = {each.name: generation[each.name] for each in fields(cls) if each.name in generation}
        return cls(**given | {"temperature": temperature, "random": np.random.default_rng(seed)})

    @property
    def is_argmax(self) -> bool:
        """Whether the largest logit always wins, so that the device can choose."""
        suppresses = self.suppress_tokens or self.begin_suppress_tokens
        return not self.temperature and self.repetition_penalty == 1 and not suppresses

    def scores(self, logits: np.ndarray, earlier: Sequence[int], is_first: bool) -> np.ndarray:
        """Logarithms of the odds of each token, after the `earlier` ones. `is_first` is true right after the prompt."""
        scores, seen = logits.astype(np.float64), list(set(earlier))
        scores[seen] *= np.where(scores[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        suppressed = [*self.suppress_tokens, *(self.begin_suppress_tokens if is_first else ())]
        scores[[token for token in suppressed if 0 <= token < len(scores)]] = -np.inf
        if not self.temperature:
            return scores
        scores /= self.temperature
        if 0 < self.top_k < len(scores):
            scores[scores < np.partition(scores, -self.top_k)[-self.top_k]] = -np.inf
        odds = np.exp(scores - scores.max())
        if self.top_p < 1:
            candidates = np.flatnonzero(odds)
            rising = candidates[np.argsort(odds[candidates], kind="stable")]
            is_in_tail = np.cumsum(odds[rising]) <= (1 - self.top_p) * odds.sum()
            scores[rising[:-1][is_in_tail[:-1]]] = -np.inf  # The likeliest always stays.
        scores[odds < self.min_p] = -np.inf
        return scores

    def choose(self, logits: np.ndarray, earlier: Sequence[int], is_first: bool) -> int:
        scores = self.scores(logits, earlier, is_first)
        if self.temperature:
            scores += self.random.gumbel(size=len(scores))  # The Gumbel-max trick draws from their softmax.
        return int(scores.argmax())
