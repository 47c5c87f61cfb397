"""The extension replays what a kernel did for an earlier call. Each call must still give what the CPU gives."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tileweld.torch
from tileweld.torch.turns import turns

DEVICE = "tileweld"


def agrees(program, turns_of_the_loop=3):
    """The program takes a function that gives new operands. It is recorded several times before anything is read."""
    results = []
    for device in ("cpu", DEVICE):
        generator = torch.Generator().manual_seed(0)
        turns.take()

        def new(*shape, device=device, generator=generator):
            return torch.randn(shape or (3, 5), generator=generator).to(device)

        results.append([program(new) for _ in range(turns_of_the_loop)])
    assert_close(results[1], results[0], check_device=False, check_stride=True, equal_nan=True)


def python_kernels_entered(run):
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name) if event == "call" else None)
    try:
        run()
    finally:
        sys.setprofile(None)
    return entered.count("kernel")


@torch.no_grad()
def test_a_step_that_repeats_enters_no_python_kernel():
    assert tileweld.torch.wait_for_extension()
    linear, norm, x = nn.Linear(5, 4).to(DEVICE), nn.LayerNorm(4).to(DEVICE), torch.randn(3, 5).to(DEVICE)

    def step():
        y = norm(linear(x)).relu_().t().contiguous().half()
        y[1:] = torch.zeros_like(y)[:1] + 2
        return functional.gelu(y * y).clone()

    counts = []
    for _ in range(3):
        torch.tileweld.synchronize()
        turns.take()
        counts.append(python_kernels_entered(step))
    assert counts[0] > 8 and counts[2] == 0


def test_operands_that_are_one_and_operands_that_are_two():
    def program(new):
        x, y = new(), new()
        return x - x, x - y, y - x, x - x.clone(), torch.where(x > 0, x, y), torch.where(x > 0, y, y)

    agrees(program)


def test_a_write_reaches_views_and_spares_clones():
    def program(new):
        x, y, z = new(), new(), new()
        clone, view = y.clone(), z.view(3, 5)
        return x.add_(new()), y.add_(clone), clone, z.add_(view), view, torch.mul(x, y, out=clone).add_(1), clone

    agrees(program)


def test_numbers_that_compare_equal():
    def program(new):
        x = new()
        whole = x.mul(9).int()
        return [whole * 1, whole * 1.0, (x > 0) * True, (x > 0) * 1, 1 / (x.abs() * 0.0), 1 / (x.abs() * -0.0)]

    agrees(program)


def test_a_scalar_tensor_on_the_host_is_read_each_time():
    agrees(lambda new: new() * new().cpu()[0, 0] + new().double().float())


def test_empty_tensors_have_memory_of_their_own():
    def program(new):
        x = new()
        blanks = [torch.empty_like(x) for _ in range(3)]
        for number, blank in enumerate(blanks):
            blank[:1], blank[1:] = number, x[1:]
        return blanks, torch.empty_like(x).copy_(x), x.clone().zero_()

    agrees(program)


def test_a_read_of_an_unwritten_tensor_is_not_replayed_for_a_written_one():
    agrees(lambda new: (torch.empty_like(new()).tan() is None, new().tan()))


def test_results_that_depend_on_elements():
    agrees(lambda new: ((x := new())[x > 0], x.nonzero().contiguous(), torch.equal(x, x.abs())))


def test_an_output_is_resized_each_time():
    agrees(lambda new: torch.add(x := new(), 1, out=x.new_empty(0)))


def test_lazy_signs():
    def program(new):
        z = torch.complex(new(), new())
        return z.clone(), z.conj().clone(), z.imag + 1, z.conj().imag + 1

    agrees(program)


def test_the_default_type():
    def program(new):
        whole = new().mul(9).int()
        halves = whole / 2
        torch.set_default_dtype(torch.bfloat16)
        try:
            return halves, whole / 2
        finally:
            torch.set_default_dtype(torch.float32)

    agrees(program)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:dropout option")
def test_a_layer_that_is_spelled_out_follows_autocast():
    layer, x, state = (
        nn.RNN(5, 4, dropout=0.5).to(DEVICE),
        torch.randn(2, 1, 5).to(DEVICE),
        torch.ones(1, 1, 4).to(DEVICE),
    )
    turns.take()
    for dtype in (torch.float32, torch.float16, torch.bfloat16) * 3:
        torch.tileweld.stats()  # With nothing in the record, no cut spoils an observation.
        with torch.autocast(DEVICE, dtype if dtype.itemsize == 2 else None, enabled=dtype.itemsize == 2):
            assert layer(x[:1], state)[0].dtype == dtype


def test_a_layer_tracks_gradients_after_calls_that_did_not():
    def program(new):
        x, weights = new(), new(4, 5).requires_grad_()
        with torch.no_grad():
            plain = functional.linear(x, weights)
        with torch.inference_mode():
            inferred = functional.linear(x, weights)
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(functional.linear(forward_ad.make_dual(x, new()), weights)).tangent
        assert inferred.is_inference() and not plain.is_inference() and not plain.requires_grad
        return (
            plain,
            inferred,
            tangent,
            torch.autograd.grad(functional.linear(x, weights).sin().sum(), weights)[0].flatten(),
        )

    agrees(program)


@torch.no_grad()
def test_filters_of_one_shape_are_each_packed():
    models, x = [nn.Conv2d(3, 4, 3) for _ in range(3)], torch.randn(2, 3, 6, 5)
    ours, y = [copy.deepcopy(model).to(DEVICE) for model in models], x.to(DEVICE)
    for _ in range(2):
        turns.take()
        assert_close([model(y) for model in ours], [model(x) for model in models], check_device=False)


def test_a_dispatch_mode_sees_every_call():
    class Counting(TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.seen += op is torch.ops.aten.mm.default
            return op(*args, **(kwargs or {}))

    x = torch.randn(5, 5).to(DEVICE)
    turns.take()
    with Counting() as mode:
        for _ in range(4):
            functional.linear(x, x)
    assert mode.seen == 4


def test_random_numbers_are_drawn_each_time():
    x = torch.randn(1, 2, 9, 8).to(DEVICE)
    turns.take()
    draws = [torch.rand_like, functional.dropout, lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.5)]
    for draw in draws:
        assert len({tuple(y.flatten().tolist()) for y in [draw(x) for _ in range(4)]}) == 4


def test_each_fallback_is_counted_or_refused():
    x = torch.rand(4).add(1).to(DEVICE)
    tileweld.torch.configure(fallback=True)
    before = torch.tileweld.stats()["fallbacks"].get("aten.igamma", 0)
    for _ in range(3):
        turns.take()
        torch.igamma(x, x)
    assert torch.tileweld.stats()["fallbacks"]["aten.igamma"] == before + 3
    tileweld.torch.configure(fallback=False)
    with pytest.raises(NotImplementedError):
        torch.igamma(x, x)


def test_a_replayed_check_names_its_own_line():
    x, good, bad = (torch.tensor(each).to(DEVICE) for each in ([1.0, 2.0, 3.0], [0, 2], [0, 3]))
    turns.take()
    fine = [x.index_select(0, good) for _ in range(2)]
    spoilt, line = x.index_select(0, bad), sys._getframe().f_lineno
    with pytest.raises(IndexError, match=f"test_replays.py:{line}"):
        spoilt.cpu()
    assert fine[1].tolist() == [1, 3]


def test_among_many_checks_only_those_that_fail_spoil_a_result():
    x = torch.arange(6.0).to(DEVICE)
    indices = [torch.tensor([at, 5 + at % 3 // 2]).to(DEVICE) for at in range(6)]
    for at, y in enumerate([x[each] for each in indices]):
        if at % 3 == 2:
            with pytest.raises(IndexError):
                y.cpu()
        else:
            assert y.tolist() == [at, 5]
