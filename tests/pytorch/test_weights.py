"""A call sees every edit of a weight, and leaves the caller's tensors as it found them."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from support.differential import seeds
from support.modules import compiled
from tileweld.compiler import driver

TOKENS = torch.tensor([1999, 3, 1999])


def fused_adam(module):
    with torch.enable_grad():
        module(TOKENS).sum().backward()
    torch.optim.Adam(module.parameters(), lr=0.5, fused=True).step()


def load_one_row(module):
    state = copy.deepcopy(module.state_dict())
    state["weight"][1999] = 3
    with torch.inference_mode():
        module.load_state_dict(state)


def move_and_edit(module):
    storage, saved = module.weight.untyped_storage(), module.weight.detach().clone()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    module.weight.data.copy_(saved)[1999] = 3


EDITS = {
    ".data": lambda module: module.weight.data[1999].fill_(3),
    "inference_mode": load_one_row,
    "fused Adam": fused_adam,
    "NumPy": lambda module: module.weight.detach().numpy()[1999].fill(3),
    "moved storage": move_and_edit,
    "grown storage": lambda module: module.weight.detach().resize_(3000, 64)[1999].fill_(3),
}


@pytest.fixture
def compiles(monkeypatch):
    calls, original = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or original(*args, **options))
    return calls


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_one_row_is_seen(edit):
    module = nn.Embedding(2000, 64)
    fast = compiled(module)
    with torch.no_grad():
        before = fast(TOKENS)
        EDITS[edit](module)
        assert torch.equal(fast(TOKENS), module(TOKENS)) and not torch.equal(before, module(TOKENS))


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize(
    "view", [lambda x: x.numpy(), np.from_dlpack, torch.from_dlpack], ids=["numpy", "dlpack", "torch"]
)
def test_writes_through_another_library_s_view_are_seen(view, early):
    module = nn.Embedding(2000, 64)
    fast = compiled(module)
    if not early:
        fast(TOKENS)
    outside = view(module.weight.detach())
    for value in range(3):
        assert torch.equal(fast(TOKENS), module.weight[TOKENS])
        outside[1999, 5] = value


def test_a_weight_in_foreign_memory_is_compared_in_full(compiles):
    array = np.random.default_rng(0).standard_normal((2000, 64), np.float32)
    fast = compiled(nn.Embedding.from_pretrained(torch.from_numpy(array)))
    for count in (1, 2):
        for _ in range(2):
            assert np.array_equal(fast(TOKENS), array[TOKENS])
        assert len(compiles) == count
        array[1999, 63] += 1


def test_a_read_that_clears_the_mark_compiles_nothing(compiles):
    module = nn.Embedding(2000, 64)
    fast = compiled(module)
    for _ in range(3):
        fast(TOKENS)
        module.weight.data_ptr()
    assert len(compiles) == 1


def test_each_graph_that_reads_a_weight_sees_its_edit():
    module = nn.Embedding(2000, 64)
    plain, doubled = compiled(module), compiled(lambda tokens: module(tokens) * 2)
    with torch.no_grad():
        for value in range(3):
            assert torch.equal(plain(TOKENS), module(TOKENS)) and torch.equal(doubled(TOKENS), module(TOKENS) * 2)
            module.weight.data[1999, 0] = value


def test_a_weight_that_moves_within_its_storage_is_seen():
    module, both = nn.Embedding(2000, 4), torch.randn(2, 2000, 4)
    fast = compiled(module)
    for half in (0, 1, 0):
        module.weight.data = both[half]
        assert torch.equal(fast(TOKENS), both[half][TOKENS])


@pytest.mark.parametrize(
    "view", [lambda w: w.t(), lambda w: w[1:], lambda w: w[:1], lambda w: w[:1].expand(3, 3)], ids=range(4)
)
def test_a_weight_that_becomes_another_view_of_its_storage_is_seen(view):
    module, x = nn.Linear(3, 3, bias=False), torch.randn(2, 3)
    fast = compiled(module)
    fast(x)
    module.weight.data = view(module.weight.data)
    torch.testing.assert_close(fast(x), module(x))


def test_frozen_weights_are_not_looked_at_again(compiles):
    array = np.random.default_rng(0).standard_normal((2000, 64), np.float32)
    fast, want = compiled(nn.Embedding.from_pretrained(torch.from_numpy(array)), freeze=True), array[TOKENS]
    for _ in range(2):
        assert np.array_equal(fast(TOKENS), want)
        array[1999] += 1
    assert len(compiles) == 1


def test_state_that_another_graph_wrote_is_seen():
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2000, 64))

        def forward(self, x):
            self.rows[1999] = x
            torch._dynamo.graph_break()
            return self.rows.sum(0)

    with torch.inference_mode():
        fast = compiled(Memory())
        for x in torch.randn(3, 64):
            assert torch.equal(fast(x), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_caller_s_tensors_can_still_be_resized(dtype):
    module, x = nn.Linear(4, 3, dtype=dtype).requires_grad_(False), torch.randn(2, 4, dtype=dtype)
    for tensor in (compiled(module)(x), x, module.weight):
        before = tensor.flatten().clone()
        assert torch.equal(tensor.resize_(1000)[: len(before)], before)


class Tied(nn.Module):
    """Its table is read in two graphs, and it keeps a state of its own."""

    def __init__(self):
        super().__init__()
        self.table, self.dense, self.norm = nn.Embedding(300, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("state", torch.zeros(50, 8))

    def forward(self, tokens, writes):
        x = self.norm(self.dense(self.table(tokens)))
        if writes:
            self.state[7] = x.mean(0)
        torch._dynamo.graph_break()
        return torch.tanh(x + self.state.sum(0)) @ self.table.weight.T


def _tensor(module, chance):
    """The name of a float parameter or buffer, its owner, and itself."""
    name = chance.choice(["table.weight", "dense.weight", "dense.bias", "norm.running_mean", "norm.weight", "state"])
    path, _, last = name.rpartition(".")
    return last, module.get_submodule(path), getattr(module.get_submodule(path), last)


def _edit(module, chance, kept):
    """`kept` has what earlier edits left behind: views of the memory, and the memory that was swapped out."""
    name, owner, x = _tensor(module, chance)
    at, value = tuple(chance.randrange(n) for n in x.shape), chance.uniform(1, 3)
    match chance.choice(
        ["data", "in place", "inference", "view", "old view", "swap", "replace", "share", "read", "load"]
    ):
        case "data":
            x.data[at] = value
        case "in place":
            x.mul_(value / 2)
        case "inference":
            with torch.inference_mode():
                x[at] = value
        case "view":
            kept["views"].append(chance.choice([torch.Tensor.numpy, np.from_dlpack, torch.detach])(x.detach()))
        case "old view" if kept["views"]:
            view = chance.choice(kept["views"])
            view[tuple(chance.randrange(n) for n in view.shape)] = value
        case "swap":
            kept[x.shape], x.data = x.data, kept.get(x.shape, x.data * 0.5)
        case "replace":
            setattr(owner, name, nn.Parameter(x + value) if isinstance(x, nn.Parameter) else x + value)
        case "share" if not kept["views"]:
            x.share_memory_()
        case "read":
            x.data_ptr()
        case "load":
            state = copy.deepcopy(owner.state_dict())
            state[name][at] = value
            owner.load_state_dict(state)


@seeds(quick=1, full=80)
def test_calls_and_edits_give_what_aot_eager_gives(seed, backend, poisoned, record_property):
    calls, first = 10, Tied().eval()
    results = []
    for module, name in ((copy.deepcopy(first), "tileweld"), (first, "aot_eager")):
        torch.compiler.reset()
        chance, kept, generator = random.Random(seed), {"views": []}, torch.Generator().manual_seed(seed)
        fast = compiled(module, backend=backend) if name == "tileweld" else torch.compile(module, backend=name)
        mode, outputs = chance.choice([torch.no_grad, torch.inference_mode]), []
        for _ in range(calls):
            with torch.no_grad():
                for _ in range(chance.randrange(3)):
                    _edit(module, chance, kept)
            with mode():
                outputs.append(
                    fast(torch.randint(300, (chance.choice([3, 5, 9]),), generator=generator), chance.random() < 0.3)
                )
        results.append(outputs)
    for call, (got, want) in enumerate(zip(*results, strict=True)):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, msg=lambda text: f"call {call}: {text}")  # noqa: B023
    record_property("cases", calls)
