"""PyTorch's own samples (OpInfo), through torch.compile on a device, against eager PyTorch in float64."""

import contextlib
import functools

import pytest
import torch
import transformers.integrations.moe  # noqa: F401 (it defines an operator)
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from support.modules import tensors
from tileweld.frontends.torch import reader, recurrences  # noqa: F401 (it defines operators)
from tileweld.frontends.torch.converters import CONVERTERS
from tileweld.frontends.torch.decompositions import decompositions

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
aten = torch.ops.aten

#: How many of an operator's samples are taken, evenly spread, and the tolerance.
TYPES = {
    torch.float32: (8, 1e-4),
    torch.int64: (2, 1e-4),
    torch.bool: (1, 1e-4),
    torch.float16: (1, 1e-2),
    torch.bfloat16: (1, 4e-2),
}
#: Their results are whatever the memory held.
UNDEFINED = ("empty", "new_empty", "resize")
OPS = {op.formatted_name: op for op in op_db}


def grouped(multiply, x, n):
    """Nine rows, for three experts of which one gets none. PyTorch wants lines of 16 bytes."""
    rows, experts = x.flatten()[:72].view(9, 8), torch.cat([x, -x]).flatten()[:192].view(3, 8, 8)
    return [multiply(rows, experts, (n[0, 0, 0, :3] * 0 + torch.tensor([4, 4, 9])).int())]


def recurrent(name, gates, x):
    """Seven steps of two rows, into a state of three."""
    values = torch.cat([x, -x]).flatten() / 3
    weights = [values[: 27 * gates].view(-1, 9), values[-9 * gates :].view(-1, 3)]
    state = x[:, :, 0, :3].contiguous()
    initial = [state, -state] if name == "lstm" else state
    return [*getattr(torch.ops.tileweld, name)(x[0], initial, weights, False, 1, 0.0, False, False, True)]


#: Samples for converted operators that OpInfo has none for. Each takes floats and small integers.
FURTHER = {
    "shifts": lambda x, n: [n << 3, n >> 1, n << n, (n * 99) >> n],
    "antialiased": lambda x, n: [functional.interpolate(x, (4, 5), mode="bicubic", antialias=True)],
    "unsafe": lambda x, n: [aten._unsafe_index_put(x, [None, None, n[0, 0, 0]], x[:, :, :1], True)],
    "conversion": lambda x, n: [torch.ops.prims.convert_element_type(n, torch.float32)],
    "bags": lambda x, n: [aten._embedding_bag(x[0, 0], n[0, 0, 0], torch.tensor([0, 4, 4]))[0]],
    "bags_forward": lambda x, n: [functional.embedding_bag(n[0, 0], x[0, 0])],
    "grouped": functools.partial(grouped, torch._grouped_mm),
    "grouped_fallback": functools.partial(grouped, torch.ops.transformers.grouped_mm_fallback),
    "lstm": lambda x, n: recurrent("lstm", 4, x),
    "gru": lambda x, n: recurrent("gru", 3, x),
    "rnn": lambda x, n: recurrent("rnn_tanh", 1, x) + recurrent("rnn_relu", 1, x),
}
NAMES, SHARES = [*OPS, *FURTHER], 12


def samples(name, dtype):
    """Each is a function of its tensors, with those."""
    torch.manual_seed(0)
    if name in FURTHER:
        own = torch.bfloat16 if name == "grouped" else torch.float32  # PyTorch traces that in no other type.
        return [(FURTHER[name], [torch.randn(1, 2, 7, 9, dtype=own), torch.randint(7, (1, 2, 7, 9))])] * (dtype == own)
    if dtype not in (op := OPS[name]).supported_dtypes("cpu"):
        return []
    everything, count = list(op.sample_inputs("cpu", dtype)), TYPES[dtype][0]
    made = []
    for at in sorted({(2 * n + 1) * len(everything) // (2 * count) for n in range(count)} if everything else ()):
        leaves, spec = tree_flatten((everything[at].input, everything[at].args, everything[at].kwargs))
        if name in ("topk", "kthvalue", "median", "nanmedian", "mode"):  # PyTorch leaves the order of ties open.
            leaves[0] = torch.randperm(leaves[0].numel()).view(leaves[0].shape).to(dtype)

        def call(*given, leaves=leaves, spec=spec):
            fresh = iter(given)
            x, args, kwargs = tree_unflatten([next(fresh).clone() if torch.is_tensor(x) else x for x in leaves], spec)
            return tensors(op(x, *args, **kwargs))

        made.append((call, [x.detach() for x in leaves if torch.is_tensor(x)]))
    return made


def converted(call, inputs):
    """The sample's graph and the operators that it comes to, if Tileweld has them all and data decides no shape."""
    with contextlib.suppress(Exception), torch.no_grad():
        call(*inputs)
        graph = make_fx(call, tracing_mode="fake")(*inputs)
        with enable_python_dispatcher():
            core = make_fx(torch.func.functionalize(graph), decompositions(), tracing_mode="fake")(*inputs)
        names = {reader.operator_of(node) for node in core.graph.nodes if node.op == "call_function"}
        names = {name.replace("_copy.", ".") if name not in CONVERTERS else name for name in names}
        shapes = [n for x in reader.tensors_of(*graph.graph.nodes) for n in x.shape]
        if names <= CONVERTERS.keys() and all(isinstance(n, int) for n in shapes):
            return graph, names
    return None, set()


@functools.cache
def usable(name, dtype):
    traced = ((call, inputs, *converted(call, inputs)) for call, inputs in samples(name, dtype))
    return [each for each in traced if each[2] is not None]


def exact(call, inputs, plain):
    """Where an argument names a type, float64 may be refused."""
    with contextlib.suppress(RuntimeError):
        wide = call(*(x.double() if x.is_floating_point() else x for x in inputs))
        if [x.shape for x in wide] == [x.shape for x in plain]:
            return wide
    return plain


def check(name, dtype, call, inputs, graph):
    torch.compiler.reset()
    with torch.no_grad():
        got, plain = torch.compile(graph, backend="tileweld", dynamic=False)(*inputs), call(*inputs)
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in plain], name
    for x, theirs, wide in zip(got, plain, exact(call, inputs, plain), strict=True):
        bound = TYPES[dtype][1] * x.is_floating_point()
        # At a step or an overflow, the type's own answer may lie far from float64's.
        right = [torch.isclose(x.double(), y.double(), bound, bound, equal_nan=True) for y in (wide, theirs)]
        assert name.startswith(UNDEFINED) or (right[0] | right[1]).all(), f"{name}, {dtype}:{graph.code}\n{x}\n{wide}"


@pytest.mark.parametrize("share", range(SHARES))
def test_every_sample_that_converts_is_right(share):
    cases = [
        (name, dtype, *sample[:3]) for name in NAMES[share::SHARES] for dtype in TYPES for sample in usable(name, dtype)
    ]
    for case in cases:
        check(*case)
    assert len(cases) > 100


def test_the_samples_reach_every_converted_operator():
    reached = {each for name in NAMES for dtype in TYPES for *_, names in usable(name, dtype) for each in names}
    # Arithmetic on sizes, and assertions, are no operators on tensors.
    kinds = {
        x.partition(".")[0] for x in CONVERTERS if not (x.endswith(".python") or x.startswith(("sym_", "_assert")))
    }
    reached.add("detach")  # PyTorch 2.14's tracer leaves it out. It has the converter of `clone`.
    assert sorted(kinds - {name.partition(".")[0] for name in reached}) == []
