"""Corners of PyTorch's meaning, where a compiled function could give a value that is wrong."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import tileweld as tw
from support.modules import compiled, error
from tileweld.compiler import driver
from tileweld.model import programs

TIMES = 1.7e9 + torch.tensor([0, 1, 2.25], dtype=torch.float64)


def agrees(function, *calls, **options):
    fast = compiled(function, **options)
    for args in calls:
        torch.testing.assert_close(fast(*args), function(*args), rtol=0, atol=0, equal_nan=True)


def test_padding_up_to_a_multiple_leaves_zeros(poisoned):
    linear = nn.Linear(8, 8)

    def padded(x):
        return functional.pad(linear(x), (0, 0, 0, (16 - x.shape[0] % 16) % 16))

    fast = compiled(padded)
    with torch.no_grad():
        for length in (5, 21, 30, 17, 9):
            x = torch.randn(length, 8)
            torch.testing.assert_close(fast(x), padded(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_linear_resizing_copies_an_axis_whose_size_stays(dynamic):
    class Resize(nn.Module):
        def forward(self, x):
            return functional.interpolate(x, scale_factor=1.1, mode="bilinear")

    fast = compiled(Resize(), dynamic)
    for x in (torch.randn(1, 2, 9, 17), torch.randn(1, 2, 20, 7)):
        torch.testing.assert_close(fast(x), want := Resize()(x))
    (got,) = tw.load(torch.export.export(Resize(), (x,))).run({"x": x}).values()
    torch.testing.assert_close(torch.from_numpy(got), want)


def test_a_roll_compiles_once_for_all_longer_lengths(monkeypatch):
    calls, compile = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or compile(*args, **options))
    agrees(lambda x: x.roll(3, 1) - x.roll(-2, 1), *((torch.randn(2, n),) for n in (9, 12, 5, 40, 7)), dynamic=True)
    assert len(calls) == 2
    agrees(lambda x: x.roll(3, 1), *((torch.randn(2, n),) for n in (9, 12, 3, 2, 4)), dynamic=True)


def test_arithmetic_on_sizes_never_wraps():
    agrees(lambda x: x * (len(x) * (len(x) * len(x) - 1)), *([torch.ones(n)] for n in (10, 20, 2000)))
    agrees(lambda x, ms: x + ms * 1000, *((torch.ones(2), ms) for ms in (3, 5, 3_000_000, -3_000_000, 2**40)))
    agrees(lambda x, ms: x + ms, *((torch.ones(2), ms) for ms in (3, 5, 2**31, 7, -(2**40))))


def test_a_size_beyond_32_bits_in_an_int64_tensor():
    fast, x = compiled(lambda x, ms: x + ms * 1000 + torch.arange(ms * 1001, ms * 1001 + 3)), torch.arange(3)
    for ms in (3, 5, 3_000_000, 3_000_001, -3_000_000, 2**40):
        assert fast(x, ms).tolist() == [ms * 2001 + 2 * at for at in range(3)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(x > 5, torch.iinfo(torch.int64).min).amax(1),
        lambda x: (x * 2654435761) % 1009,
        lambda x: (x * 1_000_000_007) % 1009,
        lambda x: (x * 0 - 2**31) // (x * 0 - 1),
        lambda x: (x << 57).flatten().sort(descending=True).values.cumsum(0),
        lambda x: (x * 6364136223846793005 + 1442695040888963407) >> 13 ^ x,
        lambda x: (x * 10**17 + 1).float().long() - (x * 10**9) @ (x.T @ x * 1001),
    ],
)
def test_int64_is_exact(function):
    x = torch.arange(12).view(3, 4) * 3 - 7
    assert torch.equal(compiled(function)(x), function(x))


def test_bfloat16_weights_stay_in_16_bits(monkeypatch):
    made, original = [], programs.program_of
    monkeypatch.setattr(programs, "program_of", lambda *args, **kw: made.append(original(*args, **kw)) or made[-1])
    module = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 64)).bfloat16()
    x = torch.randn(5, 64).bfloat16()
    with torch.no_grad():
        got, want = compiled(module)(x), copy.deepcopy(module).double()(x.double())
    assert got.dtype == torch.bfloat16 and (got - want).norm() < 1e-2 * want.norm()
    assert made[0].memory.weights < 1.05 * sum(weight.nbytes for weight in module.parameters())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_a_changing_int_wraps_to_a_narrow_type(dtype):
    def function(x, n):
        return x + n, x * n, x < n, x & n

    agrees(function, *((torch.tensor([1, 2, 100], dtype=dtype), n) for n in (2, 3, -1, 300, 0)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scalar", [1.3, torch.tensor(1.3), torch.tensor(1.3, dtype=torch.float64)], ids=repr)
def test_a_scalar_is_rounded_to_the_tensor_s_type_where_pytorch_does_so(dtype, scalar):
    def function(x, s):
        return (
            x % s,
            x.fmod(s),
            x - s,
            x + s,
            x * s,
            x // s,
            x.div(s, rounding_mode="trunc"),
            x == s,
            x.clamp(max=s) - x,
        )

    agrees(function, (torch.tensor([1.3, 2.6, 3.9, -1.3, 0.4], dtype=dtype), scalar))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x // 0,
        lambda x, i: x % (i + 1),
        lambda x, i: x.fmod(i + 1),
        lambda x, i: x.div(i + 1, rounding_mode="trunc"),
        lambda x, i: x.index_add(0, i, x[:1]),
        lambda x, i: x.index_copy(0, i, x[:1]),
        lambda x, i: functional.max_unpool1d(x.float()[None], (x + 2)[None], 2),
        lambda x, i: functional.binary_cross_entropy(x.float(), x.float().sigmoid()),
        lambda x, i: functional.one_hot(x, 5),
    ],
)
def test_what_pytorch_refuses_is_an_error(function):
    args = torch.tensor([7, -7]), torch.tensor([-1])
    with pytest.raises((RuntimeError, IndexError)):
        function(*args)
    with pytest.raises((RuntimeError, tw.TileweldError), match=r"by zero|out of range|between 0 and 1"):
        compiled(function)(*args)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_derivative_inside_the_graph(mode):
    linear, x = nn.Linear(3, 2), torch.tensor([0.5, 1, 2])
    with mode():
        assert compiled(torch.func.grad(lambda y: (y * y).sum()))(x).tolist() == [1, 2, 4]
        for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
            function = transform(lambda y: linear(y).tanh())
            got = compiled(function, fallback=True)(x)
            torch.testing.assert_close(got, function(x))
            assert torch.is_grad_enabled() == (mode is torch.enable_grad)


def test_strides_count_from_each_input_s_own_offset():
    whole = torch.arange(8.0)
    agrees(lambda x: x.as_strided((2,), (1,)) * 2, [whole[:4]], [whole[4:]])
    agrees(lambda x: x.as_strided((2,), (2,), 1) * 2, [whole[:4].clone()], [whole[4:]])
    agrees(lambda x: x[1:].as_strided((2,), (1,)) * 2, [whole[:4]], [whole[4:]])


def test_a_decomposition_never_writes():
    x = torch.randn(3, 4)
    agrees(lambda x: x.t().index_fill(0, torch.tensor([0, -1]), 7), [x])
    agrees(lambda x, value: x.t().index_fill(-1, torch.tensor(1), value), [x, torch.tensor(2.5)])
    agrees(lambda x: x[0, 0].index_fill(0, torch.tensor([0]), 7), [x])


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"Wrapper({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return Wrapper(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))


def test_a_tensor_subclass_is_unwrapped_and_wrapped_again():
    x = torch.randn(5)
    got = compiled(lambda x: x * 2 + 1)(Wrapper(x))
    assert type(got) is Wrapper and torch.equal(got.inner, x * 2 + 1)


def test_float64_scalars_are_exact():
    agrees(lambda t: (t + 30 > t, (t + 30 - t).float(), t.long()), [TIMES[0]], [TIMES[2]])
    agrees(lambda x, t: (x * (t - 1.7e9), x > t - 1.7e9), (torch.arange(4.0), TIMES[2]))
    agrees(lambda x: x.sum().double() + 1.7e9 - 1.7e9, [torch.arange(4.0)])
    agrees(lambda x, scale: x * scale + scale, *((torch.arange(4.0), scale) for scale in (0.5, 0.25, 1e300)))


def test_float64_tensors_are_exact_unless_a_precision_narrows_them():
    agrees(lambda t: t - t.min(), [TIMES], fallback=True)
    assert compiled(lambda t: t - t.amin(), precision="float32")(TIMES).tolist() == [0, 0, 0]


def test_a_float32_that_is_widened_for_one_basic_operation_stays_on_the_device():
    x, y = torch.randn(2, 3, 5)
    agrees(lambda x, y: ((x.double() * y.double()).float(), (x.double().T - 3).float(), x.double()), (x, y))
    with pytest.raises(Exception, match="with float64"):
        compiled(lambda x: (x.double() + 2**30 - 2**30).float())(x)


def test_float64_from_a_type_that_tileweld_lacks_is_exact():
    whole, base = torch.tensor([1700000001, 1700000003]).to(torch.uint32), torch.tensor([1.7e9, 1.7e9])
    subtract = torch.compile(lambda u, y: (u.double() - y.double()).float(), backend="tileweld")
    assert subtract(whole, base).tolist() == [1, 3]
    parts = torch.compile(lambda z: (z.real - z.imag).float(), backend="tileweld")
    assert parts(torch.tensor([complex(1.7e9 + 1, 1.7e9)], dtype=torch.complex128)).item() == 1


def test_an_exported_program_s_float64_is_exact():
    class Clock(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.register_buffer("start", TIMES[0].clone())

        def forward(self, x, t):
            steps = torch.arange(x.shape[0], dtype=torch.float64)
            phase = torch.sin(t[:, None] + steps * 1e9).float()
            latest, place = t.max(0)
            return (phase @ self.linear(x)).tanh() * (latest - self.start), t - self.start, place, t, x.shape[0] * 2

    module, length = Clock(), torch.export.Dim("length", max=50)
    program = torch.export.export(module, (torch.randn(5, 4), TIMES), dynamic_shapes=({0: length}, None))
    loaded = pickle.loads(pickle.dumps(tw.load(program)))
    for x in (torch.randn(5, 4), torch.randn(7, 4)):
        got, want = [*map(torch.from_numpy, loaded.run({"x": x, "t": TIMES}).values())], module(x, TIMES)
        assert error(got[0], want[0].detach()) < 1e-5 and got[4] == want[4]
        torch.testing.assert_close(got[1:4], [*want[1:4]], rtol=0, atol=0)
    with pytest.raises(tw.ModelError, match="exported for sizes"):
        loaded.run({"x": torch.randn(51, 4), "t": TIMES})


def test_nothing_may_be_divided_by_zero():
    fast = torch.compile(lambda x, y: (x % 0, x // y, 7 % (y + 3)), backend="tileweld", fullgraph=True)
    rest, quotient, other = fast(torch.zeros(0, 2, dtype=torch.int64), torch.tensor([0, 1]))
    assert rest.shape == quotient.shape == (0, 2) and other.tolist() == [1, 3]
