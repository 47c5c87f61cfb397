"""Runs PyTorch's own samples (OpInfo) on the device, against the CPU. Import `tileweld.torch` first.

As a program it takes a key of `SWEEPS` and operators' names. It prints a line before each sample, so that a crash shows
which one did it.
"""

import contextlib
import faulthandler
import functools
import json
import os
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

DEVICE = "tileweld"
#: How many of an operator's samples are taken, evenly spread, and the tolerance.
TYPES = {
    torch.float32: (3, 1e-4),
    torch.complex64: (1, 1e-4),
    torch.float64: (1, 1e-11),
    torch.float16: (1, 1e-2),
    torch.bfloat16: (1, 4e-2),
    torch.int64: (1, 1e-4),
    torch.int16: (1, 1e-4),
    torch.bool: (1, 1e-4),
}
DIFFERENTIATED = (torch.float32, torch.complex64, torch.float16)
#: Those that the CPU has. One that takes only integers, say, is counted in its first type.
OPS = {op.formatted_name: op for op in op_db if TYPES.keys() & op.supported_dtypes("cpu")}
#: Their results are whatever the memory held.
_UNDEFINED = ("empty", "new_empty", "resize")
#: As on CUDA, their statistics have 32 bits. The CPU gives them the input's type.
_NORMS = ("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")
_WIDER = {torch.float32: torch.float64, torch.float16: torch.float64, torch.bfloat16: torch.float64}
_WIDER[torch.complex64] = torch.complex128


def samples(op, dtype, count, requires_grad=False):
    torch.manual_seed(0)
    everything = [*op.sample_inputs("cpu", dtype, requires_grad)]
    chosen = sorted({(2 * n + 1) * len(everything) // (2 * count) for n in range(count)} if everything else ())
    for at, sample in enumerate(map(everything.__getitem__, chosen)):
        if "polygamma" in op.name and not dtype.is_floating_point and dtype != torch.bool:
            sample.input = sample.input.abs()  # At a pole, the CPU divides by whatever sin(πn) rounds to.
        if op.name in ("topk", "sort", "argsort", "msort", "kthvalue", "median", "nanmedian", "mode"):
            # PyTorch leaves the order of ties open.
            distinct = torch.randperm(sample.input.numel()).view(sample.input.shape)
            sample.input = distinct.to(dtype) if dtype != torch.bool and distinct.numel() < 256 else sample.input
            sample.input.requires_grad_(requires_grad)
        # Every other element of these storages is NaN, or some such.
        yield sample.noncontiguous() if at % 3 == 2 and "sparse" not in op.name else sample


def placed(sample, device, types=None):
    """A copy of its arguments, with the same strides and aliases."""
    storages, types = {}, types or {}

    def place(x):
        if isinstance(x, str | torch.device) and str(x) == "cpu":
            return device
        if not torch.is_tensor(x):
            return x
        if x.layout != torch.strided:
            return x.to(device, copy=True)
        if (key := (x.untyped_storage()._cdata, x.dtype)) not in storages:
            whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
            storages[key] = whole.to(device, types.get(x.dtype, x.dtype), copy=True)
        y = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
        y = y.conj() if x.is_conj() else y
        return y.detach().requires_grad_() if x.requires_grad else y

    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    x, args, kwargs = tree_unflatten([*map(place, leaves)], spec)
    if sample.name == "indices on the host":
        args = sample.args
    return x, args, kwargs


def _rehearse(run, sample):
    """With other floats, so that the extension replays the next call wherever it can."""
    from tileweld.torch.turns import turns

    def other(x):
        is_float = torch.is_tensor(x) and x.layout == torch.strided and x.is_floating_point()
        return (
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).fill_(0.5).requires_grad_(x.requires_grad)
            if is_float
            else x
        )

    with contextlib.suppress(Exception):
        decoy = sample.transform(other)
        turns.take()
        run(decoy)
    turns.take()


def _tensors(given):
    return [x for x in tree_leaves(given) if torch.is_tensor(x)]


def _results(made):
    leaves = tree_leaves([*made] if isinstance(made, tuple) else made)
    return [torch.tensor(x) if isinstance(x, bool | int | float | complex) else x for x in leaves if x is not None]


class _Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        made = op(*args, **(kwargs or {}))
        self.seen |= before is not None and not torch.equal(before, torch.get_rng_state())
        return made


def _aliases(results, inputs):
    """For each result, the input that it is a view of, and how."""
    addresses = [x.untyped_storage()._cdata if x.layout == torch.strided else None for x in inputs]
    return [
        (addresses.index(x.untyped_storage()._cdata), x.stride(), x.storage_offset())
        if x.layout == torch.strided and x.untyped_storage()._cdata in addresses and x.numel() > 1
        else None
        for x in results
    ]


def _assert_close(got, plain, wide, bound):
    """At a step or an overflow, the type's own answer may lie far from float64's."""
    got, plain, wide = (x.to_dense().resolve_conj().resolve_neg() for x in (got, plain, wide))
    if not (got.is_floating_point() or got.is_complex()):
        right = (got == plain) | (got == wide)
    else:
        got, plain, wide = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, plain, wide))
        close = [torch.isclose(got, y.to(got.dtype), bound, bound, equal_nan=True) for y in (plain, wide)]
        # Where a problem is ill-conditioned, the CPU's own rounding shows by how much.
        slack = 4 * (plain - wide).abs().nan_to_num(0, 0, 0).max() if got.numel() else 0
        right = close[0] | close[1] | ((got - wide).abs() <= torch.minimum(slack + 0 * wide.abs(), wide.abs() / 20))
    assert right.all(), f"got {got[~right][:4].tolist()}, not {wide[~right][:4].tolist()}, in {[*got.shape]}"


def _variants(op, sample, is_first):
    """Each takes the arguments, and gives the results. The CPU may refuse one."""
    yield "function", lambda x, args, kwargs: op(x, *args, **kwargs)
    if is_first and op.inplace_variant and not sample.broadcasts_input:
        yield "in place", lambda x, args, kwargs: op.inplace_variant(x, *args, **kwargs)
    if is_first and op.supports_out:

        def with_out(x, args, kwargs):
            first, others, named = placed(sample, "cpu")
            like = op(first, *others, **named)
            device = next((each.device for each in _tensors([x, args])), kwargs.get("device", "cpu"))
            outs = [torch.empty(0, dtype=each.dtype, device=device) for each in _results(like)]
            op(x, *args, **kwargs, out=outs[0] if torch.is_tensor(like) else tuple(outs))
            return outs

        yield "out", with_out


def _compare(op, sample, call, bound):
    def on_cpu(types=None):
        given = placed(sample, "cpu", types)
        return _results(call(*given)), _tensors(given)

    try:
        plain, inputs = on_cpu()
    except Exception:
        return
    wide = plain + inputs
    with contextlib.suppress(Exception):  # Where an argument names a type, float64 may be refused.
        exact = _tensors(on_cpu(_WIDER))
        wide = exact if [x.shape for x in exact] == [x.shape for x in wide] else wide
    with _Draws() as draws, contextlib.suppress(Exception):
        on_cpu()

    _rehearse(lambda decoy: call(*placed(decoy, DEVICE)), sample)
    given = placed(sample, DEVICE)
    got, ours = _results(call(*given)), _tensors(given)
    if op.name in _NORMS and plain[0].itemsize == 2:
        got[1:] = (x.to(y.dtype) for x, y in zip(got[1:], plain[1:], strict=True))
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in plain], "shapes or types differ"
    assert _aliases(got, ours) == _aliases(plain, inputs), "aliases differ"
    read = [x.cpu() for x in got + ours]
    if not (draws.seen or op.name.startswith(_UNDEFINED)):
        for each in zip(read, plain + inputs, wide, strict=True):
            _assert_close(*each, max(bound, TYPES.get(each[0].dtype, (0, 0))[1]))


def check(name, types=TYPES, announce=lambda case: None):
    """What went wrong, and the fallbacks in the operator's first type. Fallbacks must be allowed."""
    op, faults, fallbacks = OPS[name], [], set()
    supported = [dtype for dtype in TYPES if dtype in op.supported_dtypes("cpu")]
    for dtype in (dtype for dtype in supported if dtype in types or dtype == supported[0]):
        count, bound = TYPES[dtype]
        chosen, before = [*samples(op, dtype, count)], _fallbacks()
        for at, sample in enumerate(chosen):
            if op.name == "tensor_split":
                sample.name = "indices on the host"
            for variant, call in _variants(op, sample, dtype == supported[0] and at == len(chosen) // 2):
                announce(case := f"{name}, {dtype}, sample {at}, {variant}")
                try:
                    with warnings.catch_warnings(action="ignore"):
                        _compare(op, sample, call, bound)
                except Exception as error:
                    if isinstance(error, NotImplementedError) and "sparse" in name:  # The device has no such tensors.
                        fallbacks.add("sparse")
                    else:
                        faults.append(f"{case}: {type(error).__name__}: {error}"[:400])
        if dtype == supported[0]:
            fallbacks.update(_fallbacks() - before)
    return faults, sorted(fallbacks)


def _gradients(op, sample, device, types=None, compiled=False):
    """Of a random sum of its results."""
    x, args, kwargs = placed(sample, device, types)
    inputs, call = [each for each in _tensors([x, args, kwargs]) if each.requires_grad], op.op
    if compiled:
        torch.compiler.reset()
        call = torch.compile(lambda *given, **named: op.op(*given, **named), backend=DEVICE)
    results = [y for y in _results(sample.output_process_fn_grad(call(x, *args, **kwargs))) if y.requires_grad]
    generator = torch.Generator().manual_seed(1)
    # Every type holds these weights exactly.
    parts = [torch.randint(-64, 65, (2, *y.shape), generator=generator) / 64 for y in results]
    weights = [(torch.complex(*w) if y.is_complex() else w[0]).to(y) for w, y in zip(parts, results, strict=True)]
    return torch.autograd.grad(results, inputs, weights, materialize_grads=True)


def _fallbacks():
    return Counter(torch.tileweld.stats()["fallbacks"])


def _compare_gradients(op, sample, bound, compiled):
    try:
        with _Draws() as draws:
            _gradients(op, sample, "cpu")
        plain = wide = _gradients(op, sample, "cpu")
    except Exception:
        return
    with contextlib.suppress(Exception):
        wide = _gradients(op, sample, "cpu", _WIDER)
    if not compiled:
        _rehearse(lambda decoy: _gradients(op, decoy, DEVICE), sample)
    got = _gradients(op, sample, DEVICE, compiled=compiled)
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in plain], "shapes or types differ"
    for ours, own, exact in zip([x.cpu() for x in got], plain, wide, strict=True):
        rounded = exact.to(own.dtype)  # Beyond the type's range, infinity is right.
        if not draws.seen:
            _assert_close(ours, own, torch.where(rounded.isinf(), rounded, exact), bound)


def check_gradients(name, types=DIFFERENTIATED, announce=lambda case: None, compiled=False):
    """What went wrong, and the fallbacks of both passes in float32."""
    op, faults, fallbacks = OPS[name], [], set()
    for dtype in (dtype for dtype in types if dtype in op.supported_backward_dtypes("cpu")):
        (count, bound), before = TYPES[dtype], _fallbacks()
        for at, sample in enumerate(samples(op, dtype, 1 if compiled else count, requires_grad=True)):
            if op.name == "tensor_split":
                sample.name = "indices on the host"
            announce(case := f"{name}, {dtype}, sample {at}, gradients")
            try:
                with warnings.catch_warnings(action="ignore"):
                    _compare_gradients(op, sample, bound, compiled)
            except Exception as error:
                if isinstance(error, NotImplementedError) and "sparse" in name:
                    fallbacks.add("sparse")
                else:
                    faults.append(f"{case}: {type(error).__name__}: {error}"[:400])
        if dtype == torch.float32:
            fallbacks.update(_fallbacks() - before)
    return faults, sorted(fallbacks)


_DIFFERENTIABLE = [name for name, op in OPS.items() if op.supports_autograd and op.supported_backward_dtypes("cpu")]
#: Each has its check, and the operators for that.
SWEEPS = {
    "results": (check, [*OPS]),
    "gradients": (check_gradients, _DIFFERENTIABLE),
    "compiled-gradients": (functools.partial(check_gradients, types=[torch.float32], compiled=True), _DIFFERENTIABLE),
}


def main(sweep, *names):
    import tileweld.torch

    faulthandler.enable()
    torch.set_num_threads(1)
    tileweld.torch.configure(os.environ.get("TILEWELD_BACKEND", "vulkan-direct"))
    tileweld.torch.wait_for_extension()
    for name in names:
        faults, fallbacks = SWEEPS[sweep][0](name, announce=lambda case: print(case, flush=True))
        print(json.dumps({"name": name, "faults": faults, "fallbacks": fallbacks}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
