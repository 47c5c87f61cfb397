"""What PyTorch's samples don't reach: wide ranges, larger matrices, ties, changing sizes and distributions."""

import functools
import math

import pytest
import torch
from torch import special
from torch.nn import functional

DEVICE = "tileweld"
full = functools.partial(pytest.param, marks=pytest.mark.full)


def error(got, want):
    return ((got.cpu().to(want.dtype) - want).norm() / want.norm()).item()


def widened(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def spread(low, high):
    """Evenly in the logarithm, with both signs if `low` is negative."""
    x = torch.logspace(math.log10(abs(low)), math.log10(high), 1501)
    return torch.cat([x, -x, torch.zeros(1)]) if low < 0 else x


#: Each has its arguments, and the size that its error is judged by near its roots.
FUNCTIONS = {
    "erfc": (special.erfc, spread(-1e-6, 9), 0),
    "erfcx": (special.erfcx, torch.cat([spread(-1e-6, 9), spread(1, 1e30)]), 0),
    "erfinv": (special.erfinv, torch.cat([spread(-1e-20, 2), 1 - spread(1e-8, 1)]), 0),
    "ndtri": (special.ndtri, torch.cat([spread(1e-37, 1), torch.linspace(-0.1, 1.1, 1201)]), 0),
    "lgamma": (torch.lgamma, torch.cat([spread(1e-30, 1e30), torch.linspace(0, 4, 1001)]), 0),
    "negative lgamma": (torch.lgamma, -spread(1e-20, 1e4), 1),
    "digamma": (special.digamma, torch.cat([spread(-1e-5, 1e3), spread(1, 1e30)]), 1),
    "trigamma": (functools.partial(special.polygamma, 1), torch.cat([spread(1e-5, 1e20), -spread(1e-3, 0.99)]), 0),
    "polygamma": (functools.partial(special.polygamma, 4), spread(1e-3, 1e6), 0),
    "zeta": (lambda x: special.zeta(1 + x, 0.75), spread(1e-1, 30), 0),
    **{name: (getattr(special, name), spread(-1e-6, 88), 0) for name in ("i0", "i1")},
    **{name: (getattr(special, name), spread(-1e-6, 1e20), 0) for name in ("i0e", "i1e")},
    **{f"k{n}": (getattr(special, f"modified_bessel_k{n}"), spread(1e-10, 80), 0) for n in (0, 1)},
    **{f"scaled k{n}": (getattr(special, f"scaled_modified_bessel_k{n}"), spread(1e-10, 1e20), 0) for n in (0, 1)},
    **{name: (getattr(special, f"bessel_{name}"), spread(-1e-6, 100), 1) for name in ("j0", "j1", "y0", "y1")},
}


@pytest.mark.parametrize("name", [name if name in ("erfinv", "lgamma", "i0e") else full(name) for name in FUNCTIONS])
def test_a_special_function_keeps_its_digits(name):
    function, x, scale = FUNCTIONS[name]
    x = torch.cat([x, torch.tensor([math.nan])])
    # A device's exp and pow lose a few bits for a large argument.
    torch.testing.assert_close(
        function(x.to(DEVICE)).cpu().double(), function(x.double()), rtol=1e-5, atol=2e-6 * scale, equal_nan=True
    )


def test_taking_floats_apart_is_exact():
    x = torch.tensor([0.0, -0.0, 1e-45, -3e-42, 1.17549435e-38, 1, -2.5, 3.4028235e38, math.inf, -math.inf, math.nan])
    for function in (lambda x: x[:, None].nextafter(x), lambda x: [*x.frexp()], lambda x: x[:-1].signbit()):
        torch.testing.assert_close(
            function(x.to(DEVICE)), function(x), rtol=0, atol=0, equal_nan=True, check_device=False
        )


def test_order_statistics_with_ties_and_nan():
    x = torch.randint(-9, 9, (5, 301)).float()
    x[1, [7, 200]], x[2] = math.nan, math.nan

    def statistics(x):
        found = [*x.cummax(1), *x.cummin(1), *x.median(1), x.nanmedian(1).values, x.kthvalue(17).values]
        return [*found, x[3:].mode(1).values, (x * 30).logcumsumexp(1)]

    torch.testing.assert_close(statistics(x.to(DEVICE)), statistics(x), equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, full(torch.complex64)], ids=str)
def test_linear_algebra_compiles_no_kernel_for_each_column(dtype):
    def solved(a, b):
        q, r = torch.linalg.qr(b)
        return torch.linalg.cholesky(a @ a.mH), torch.linalg.solve(a.flip(-1), b), a.slogdet()[1], q, r

    a, b = torch.randn(2, 67, 67, dtype=dtype) + 20 * torch.eye(67), torch.randn(2, 67, 29, dtype=dtype)
    before = torch.tileweld.stats()["compiles"]
    assert max(map(error, solved(a.to(DEVICE), b.to(DEVICE)), solved(widened(a), widened(b)))) < 2e-6
    assert torch.tileweld.stats()["compiles"] - before < 50


def test_a_matrix_that_has_no_factors_is_refused():
    x = torch.tensor([[1.0, 2], [2, 4]], device=DEVICE)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        x.inverse()
    with pytest.raises(torch.linalg.LinAlgError, match="order 2 is not positive-definite"):
        torch.linalg.cholesky(x)
    assert x.det().item() == 0


def log_spectrum(wave):
    window = torch.hann_window(400, dtype=wave.dtype, device=wave.device)
    return (torch.stft(wave, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2 + 1).log10()


def vocoder(wave):
    window = torch.hann_window(20, dtype=wave.dtype, device=wave.device)
    spectrum = torch.stft(wave, 20, 5, window=window, return_complex=True)
    return torch.istft(spectrum.abs().sqrt() * torch.exp(spectrum.angle().cos() * 1j), 20, 5, window=window)


def rotary(wave):
    x = wave.view(2, -1, 10)
    steps, rates = (torch.arange(n, dtype=x.dtype, device=x.device) for n in (x.shape[1], 5))
    table = torch.polar(torch.ones_like(angles := torch.outer(steps, 0.125 * 0.5**rates)), angles)
    return torch.view_as_real(torch.view_as_complex(x.reshape(2, -1, 5, 2)) * table).flatten(2)


@pytest.mark.parametrize("function", [log_spectrum, vocoder, rotary])
def test_signals_of_changing_length_stop_compiling(function):
    compiles = []
    for length in (1000, 1370, 1610, 1850, 1230, 1490):
        wave = torch.randn(2, length)
        assert error(function(wave.to(DEVICE)), function(wave.double())) < 1e-5
        compiles.append(torch.tileweld.stats()["compiles"])
    assert compiles[-1] == compiles[-3]


@pytest.mark.parametrize("length", [1, 257, full(1000), full(4096), full(2 * 1009)])
def test_fourier_transforms_of_any_length(length):
    x = torch.randn(3, length, dtype=torch.complex64)
    for function in (torch.fft.ifft2, lambda x: torch.fft.rfft(x.imag), lambda x: torch.fft.irfft(x, length)):
        assert error(function(x.to(DEVICE)), function(widened(x))) < 2e-6


def test_the_real_bins_of_a_spectrum_have_the_cpus_angles():
    x = torch.randn(40, 20)
    assert error(torch.fft.rfft(x.to(DEVICE)).angle(), torch.fft.rfft(x.double()).angle()) < 1e-5


RESAMPLINGS = {
    "average": lambda x: functional.avg_pool2d(x, (3, 2), 2, 1, True, False),
    "divided": lambda x: functional.avg_pool3d(x, 2, 1, divisor_override=3),
    "adaptive": lambda x: functional.adaptive_avg_pool2d(x, (3, 4)),
    "peaks": lambda x: functional.max_pool2d(x, 3, 2) * functional.adaptive_max_pool2d(x, (3, 4)),
    "replicated": lambda x: functional.pad(x, (1, 2, 0, 3), "replicate"),
    "nearest": lambda x: functional.interpolate(x, scale_factor=(1.7, 2)),
    "exact": lambda x: functional.interpolate(x[None], (4, 5, 11), mode="nearest-exact"),
    "bilinear": lambda x: functional.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear"),
    "bicubic": lambda x: functional.interpolate(x, (10, 5), mode="bicubic", align_corners=True),
    "antialiased": lambda x: functional.interpolate(x, (4, 5), mode="bilinear", antialias=True),
}


@pytest.mark.parametrize("name", [name if name == "bilinear" else full(name) for name in RESAMPLINGS])
def test_the_gradient_of_resampling(name):
    x = torch.randn(2, 3, 7, 9)
    got, want = (y.requires_grad_() for y in (x.to(DEVICE), x.double()))
    for y in (got, want):
        RESAMPLINGS[name](y).square().sum().backward()
    assert error(got.grad, want.grad) < 2e-6


def test_a_number_stands_for_a_tensor():
    def function(x):
        return special.xlogy(x, 2), special.xlog1py(3, x), special.legendre_polynomial_p(x, 5), special.zeta(2, x)

    x = torch.rand(7)
    torch.testing.assert_close(function(x.to(DEVICE)), function(x), check_device=False)


def weights(x):
    return torch.arange(7.0, device=x.device)


DRAWS = {
    "uniform": lambda x: x.uniform_(-2, 3),
    "normal": lambda x: x.normal_(1, 2),
    "integers": lambda x: torch.randint_like(x, -3, 9),
    "around": lambda x: torch.normal(x, x * 3),
    "complex": lambda x: torch.view_as_real(torch.randn_like(x, dtype=torch.complex64)),
    "half": lambda x: torch.rand_like(x, dtype=torch.float16),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "exponential": lambda x: x.exponential_(3),
    "log normal": lambda x: x.log_normal_(0.5, 1.5),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "geometric": lambda x: x.geometric_(0.2),
    "permutation": lambda x: torch.randperm(len(x), device=x.device).diff(),
    "multinomial": lambda x: weights(x).multinomial(len(x), True),
    "no replacement": lambda x: weights(x).expand(len(x), 7).multinomial(3)[:, 2],
    "dropout": lambda x: functional.dropout(x, 0.75),
    "channel dropout": lambda x: functional.dropout2d(x.view(100, -1, 1, 1), 0.5),
    "alpha dropout": lambda x: functional.alpha_dropout(x, 0.3, True).round(decimals=3),
    "rrelu": lambda x: functional.rrelu(-x, training=True),
    "gumbel": lambda x: functional.gumbel_softmax(x.view(-1, 2))[:, 0],
}


@pytest.mark.parametrize("name", [name if at < 3 else full(name) for at, name in enumerate(DRAWS)])
def test_random_numbers_have_the_cpus_distribution(name):
    """Kolmogorov and Smirnov's test, which a right sampler fails for one seed in 100,000."""
    got, want = (DRAWS[name](torch.ones(40000, device=device)).cpu().flatten().float() for device in (DEVICE, "cpu"))
    points = torch.cat([got, want]) + 1e-6
    ours, theirs = (torch.searchsorted(x.sort().values, points, right=True) / len(x) for x in (got, want))
    assert (ours - theirs).abs().max() < 2.5 * math.sqrt(2 / len(got))


def test_a_changing_float_fills_integers_exactly():
    for value in (1.0, 2.0**24 + 1, 2.0**40 + 3):
        assert torch.full([2], value, dtype=torch.int64, device=DEVICE).tolist() == [int(value)] * 2


def test_searching_promotes_its_operands():
    edges = torch.tensor([1, 3, 5], device=DEVICE)
    assert torch.searchsorted(edges, edges + 0.5).tolist() == [1, 2, 3]
    assert [torch.searchsorted(edges, 3, right=right).item() for right in (False, True)] == [1, 2]


def test_adding_by_index_broadcasts_nothing():
    x, index = torch.zeros(3, 2, device=DEVICE), torch.tensor([0, 2], device=DEVICE)
    with pytest.raises(RuntimeError, match="shape must match"):
        x.index_add(0, index, x[:2, :1])


def test_float64_keeps_all_its_bits():
    def function(x):
        y = torch.arange(6, dtype=x.dtype, device=x.device).view(2, 3) * 1e-13 + x
        y[:, 1] += x.float()[:, 0]
        y.view(torch.int64)[0] += 1
        return y, (y @ y.T).cos(), torch.polar(x, y), y.float() * y[0, 0], y > x

    x = torch.randn(2, 3, dtype=torch.float64)
    torch.testing.assert_close(function(x.to(DEVICE)), function(x), rtol=0, atol=0, check_device=False)


def test_float64_draws_from_the_devices_generator():
    def drawn():
        torch.tileweld.manual_seed(3)
        return torch.empty(99, dtype=torch.float64, device=DEVICE).uniform_(1e9, 1e9 + 1).tolist()

    assert drawn() == drawn() and len({*drawn()}) > 90


@pytest.mark.full
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gradients_of_solving_and_of_determinants(is_transposed):
    x = torch.randn(2, 4, 4) + 2 * torch.eye(4).flip(0)
    got, want = (y.requires_grad_() for y in (x.to(DEVICE), x.double()))
    for y in (got, want):
        a = y.mT if is_transposed else y
        (torch.linalg.solve(a, y[..., :2].cos()).sum() + a.det().sum() / 9 + a.slogdet()[1].sum()).backward()
    assert error(got.grad, want.grad) < 1e-5
