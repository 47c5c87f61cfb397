"""The chat's loop gives the tokens of `generate` on the CPU, though it replays the model's step."""

import copy
import functools

import pytest
import torch
import transformers as hf

from support.small_decoders import MODELS, built
from tileweld.torch import decoding
from tileweld.torch.capturing import Replayer
from tileweld.torch.storage import cell_of

full = pytest.mark.full


class Stream(list):
    def put(self, token):
        self.extend(token.tolist())

    def end(self):
        self.append("end")


def decoder(model):
    """A function that gives a prompt's whole sequence, and how often Python ran the model for that."""
    ours, calls, loop = copy.deepcopy(model).to("tileweld"), [], {"custom_generate": decoding.decode}
    ours.register_forward_pre_hook(lambda *_: calls.append(None))
    assert decoding.suits(ours)
    loop["replayer"] = Replayer()

    def decoded(prompt, **options):
        calls.clear()
        made = ours.generate(prompt.to("tileweld"), stream=(stream := Stream()), **loop, **options)
        assert stream == [*made[0, prompt.shape[1] :].tolist(), "end"]
        return made, len(calls)

    return decoded


@full
@pytest.mark.parametrize("name", MODELS)
def test_the_tokens_are_the_cpus_past_the_window(name):
    decoded = decoder(model := built(name))
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "repetition_penalty": 1.3}
    for prompt, most_calls in zip(torch.randint(3, 211, (2, 1, 4)), (4, 1), strict=True):
        got, calls = decoded(prompt, **options)
        assert got.tolist() == model.generate(prompt, **options).tolist()
        assert calls <= most_calls


@full
def test_a_full_cache_is_replaced_and_an_end_is_seen_at_once(monkeypatch):
    monkeypatch.setattr(decoding, "_LEAST_CAPACITY", 16)
    model, prompt = built("llama", num_hidden_layers=1), torch.randint(3, 211, (1, 4))
    options = {"max_new_tokens": 40, "no_repeat_ngram_size": 1, "suppress_tokens": [2]}
    want = model.generate(prompt, **options)[:, :27]
    assert decoder(model)(prompt, eos_token_id=int(want[0, -1]), **options)[0].tolist() == want.tolist()


@full
def test_sampling_draws_anew_for_each_token():
    model = built("llama", num_hidden_layers=1)
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": True, "temperature": 1e3, "top_k": 0}
    assert len(decoder(model)(torch.tensor([[5]]), **options)[0].unique()) > 20


@full
def test_a_model_with_no_positions_is_left_to_generate():
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    assert not decoding.suits(hf.FalconForCausalLM(hf.FalconConfig(alibi=True, **sizes)))
    assert not decoding.suits(hf.BloomForCausalLM(hf.BloomConfig(**sizes)))


def on_device(*values):
    return torch.tensor(values, device="tileweld")


def test_a_replay_updates_its_state_and_spares_a_copy_of_that():
    table, calls = on_device(0, 0, 0, 0, 0, 0, 0, 0), []

    def write(at):
        calls.append(None)
        return table.index_copy_(0, at, at * on_device(3)).sum()

    captured = functools.partial(Replayer(), write, state=[cell_of(table)])
    assert [captured(on_device(at)).item() for at in range(1, 6)] == [3, 9, 18, 30, 45]
    assert len(calls) == 2
    snapshot = torch.empty_like(table).copy_(table)
    assert captured(on_device(6)).item() == 63 and snapshot.sum().item() == 45
    with pytest.raises(IndexError):
        captured(on_device(8)).item()


@pytest.mark.parametrize("kind", ["reads", "hides state", "counts"])
def test_a_function_that_changes_is_not_replayed(kind):
    hidden, numbers = on_device(0.0), iter(range(1, 9))
    functions = {
        "reads": lambda x: x * (1 + (x.item() > 3)),
        "hides state": lambda x: x * hidden.add_(x > 3),
        "counts": lambda x: x * next(numbers),
    }
    captured = functools.partial(Replayer(), functions[kind], state=[])
    want = {"reads": [1, 2, 3, 8, 10], "hides state": [0, 0, 0, 4, 10], "counts": [1, 4, 9, 16, 25]}
    assert [captured(on_device(x + 1.0)).item() for x in range(5)] == want[kind]
