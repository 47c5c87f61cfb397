"""An error spoils only what depends on it, and the process goes on."""

import itertools
import sys

import pytest
import torch
from torch.testing import assert_close

from support.spy import raising
from tileweld.torch.structures import Structure


def test_wrong_shapes_raise_at_once():
    x = torch.ones(2, 3, device="tileweld")
    for wrong in (lambda: x @ x, lambda: x + x.t(), lambda: x.view(4), lambda: x.sum(2), lambda: x.long().add_(0.5)):
        with pytest.raises((RuntimeError, IndexError)):
            wrong()
    assert (x + 1).sum().item() == 12


def test_what_the_cpu_refuses_is_refused():
    x = torch.tensor([7, 3]).to("tileweld")
    for wrong in (lambda: x**-2, lambda: (x > 3) - x, lambda: x - True, lambda: 1 - (x > 3), lambda: x.sub_(x > 3)):
        with pytest.raises(RuntimeError, match=r"negative integer powers|Subtraction"):
            wrong()
    assert (x**2 - 1).tolist() == [48, 8]


def test_a_wrong_index_names_its_line_and_spoils_only_what_follows():
    x, index = torch.arange(4.0).to("tileweld"), torch.tensor([1, 7]).to("tileweld")
    before = x * 2
    picked, line = x[index], sys._getframe().f_lineno
    follows, apart = picked + 1, before + 1
    assert apart.tolist() == [1, 3, 5, 7]
    for spoilt in (follows.cpu, picked.tolist, lambda: (follows * 2).sum().item()):
        with pytest.raises(IndexError, match=rf"test_errors\.py:{line}"):
            spoilt()
    assert picked.copy_(before[:2]).tolist() == [0, 2]
    torch.tileweld.synchronize()


def test_synchronizing_tells_of_an_error_once():
    kept = torch.nn.Embedding(3, 2, device="tileweld")(torch.tensor([3], device="tileweld"))
    with pytest.raises(IndexError):
        torch.tileweld.synchronize()
    torch.tileweld.synchronize()
    with pytest.raises(IndexError):
        kept.cpu()


@pytest.mark.parametrize("runs", range(3))
@torch.no_grad()
def test_an_interrupt_loses_nothing(runs, monkeypatch):
    """The stretch of products is cut out, so one flush is three runs."""
    layers, x = [torch.nn.Linear(4, 4) for _ in range(9)], torch.randn(3, 4)

    def program(y):
        early = y = y.sin()
        for layer in layers:
            y = y + layer.to(y.device)(y) / 8
            for _ in range(6):
                y = y.sin() * 1.5
        return early, y.cos_()

    want, got = program(x), program(x.to("tileweld"))
    fault, run = raising(KeyboardInterrupt, runs), Structure.run
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Structure, "run", lambda *args: fault() or run(*args))
        got[1].cpu()
    assert_close(got, want, check_device=False)


def test_an_interrupt_at_any_call_loses_nothing():
    def program(x, weights, index):
        return (early := x.sin()), (early @ weights)[index]

    def interrupt(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("tileweld.") and frame.f_code.co_name != "<genexpr>"
        if is_ours and event in ("call", "c_return"):
            fault()

    inputs = torch.randn(3, 4), torch.randn(4, 4), torch.tensor([2, 0])
    want, there = program(*inputs), [x.to("tileweld") for x in inputs]
    got = program(*there)
    (got[1] * 2).cpu()
    for calls in itertools.count():
        got, fault = program(*there), raising(KeyboardInterrupt, calls)
        try:
            sys.setprofile(interrupt)
            (got[1] * 2).cpu()
            break
        except KeyboardInterrupt:
            assert_close([(x + 1).cpu() for x in got], [x + 1 for x in want])
        finally:
            sys.setprofile(None)
    assert calls > 50


def test_a_tensor_that_can_never_fit():
    x = torch.ones(1 << 10, device="tileweld")
    for large in (lambda: torch.empty(1 << 46, device="tileweld"), lambda: x.expand(1 << 36, -1) + 1):
        with pytest.raises(torch.OutOfMemoryError):
            large()
    assert x.sum().item() == 1 << 10


def test_a_fault_of_the_compiler_spoils_one_operator(monkeypatch):
    run = Structure.run

    def broken(self, *args):
        if any(node.form.step.kind == "sinh" for node in self.nodes.values()):
            raise KeyError("a bug")
        return run(self, *args)

    monkeypatch.setattr(Structure, "run", broken)
    x = torch.arange(3.0).to("tileweld")
    spoilt, apart = x.sinh() + 1, x * 2
    assert apart.tolist() == [0, 2, 4]
    with pytest.raises(NotImplementedError, match=r"sinh.*a bug"):
        spoilt.cpu()


def test_a_wrong_label_names_its_line_and_spares_other_results():
    logits, labels = torch.randn(2, 3).to("tileweld"), torch.tensor([0, 7]).to("tileweld")
    other, loss = logits + 1, torch.nn.functional.cross_entropy(logits, labels)
    with pytest.raises(IndexError, match=r"test_errors.py:\d+: an index is out of range"):
        loss.item()
    assert_close(other.cpu(), logits.cpu() + 1)


def test_operators_that_share_a_wrong_index_all_fail():
    index = torch.tensor([1, 5]).to("tileweld")
    results = [torch.randn(4, 3).to("tileweld").index_select(0, index) for _ in range(2)]
    for result in reversed(results):
        with pytest.raises(IndexError):
            result.cpu()
