"""Random functions over sequences of lengths, against eager PyTorch."""

import torch
from torch.nn import functional

from support.differential import seeds
from support.random_programs import RandomProgram, assert_close


class TorchLibrary:
    add, multiply, maximum = map(staticmethod, (torch.add, torch.mul, torch.maximum))
    tanh, exp, softmax, cumsum = map(staticmethod, (torch.tanh, torch.exp, torch.softmax, torch.cumsum))
    matmul, reshape, permute, concat = map(staticmethod, (torch.matmul, torch.reshape, torch.permute, torch.cat))
    larger, smaller, expand = map(staticmethod, (max, min, torch.broadcast_to))

    def constant(self, value):
        return value

    def shape(self, x):
        return list(x.shape)

    def number(self, size):
        return torch.full((), size, dtype=torch.float32)

    def arange(self, start, count):
        return torch.arange(start, start + count)

    def as_float(self, x):
        return x.float()

    def where_below(self, indices, size, x, fill):
        return torch.where(indices < size, x, fill)

    def wrapped_gather(self, x, indices, axis):
        return x.index_select(axis, indices % x.shape[axis])

    def reduce(self, kind, x, axis):
        return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[kind](x, axis, True)

    def pad(self, x, axis, before, after, mode, fill):
        if mode == "constant":
            return functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [before, after], value=fill)
        last = x.movedim(axis, -1)
        lines = functional.pad(last.reshape(1, -1, last.shape[-1]), [before, after], mode.replace("edge", "replicate"))
        return lines.reshape(*last.shape[:-1], -1).movedim(-1, axis)

    def slice(self, x, axis, start, stop, step):
        return x[(slice(None),) * axis + (slice(start, stop, step),)]

    def flip(self, x, axis):
        return x.flip(axis)

    def conv(self, lines, taps, stride, padding):
        return functional.conv1d(lines, taps.reshape(1, 1, -1), stride=stride, padding=padding)

    def max_pool(self, lines, window, stride, padding):
        return functional.max_pool1d(lines, window, stride, padding)

    def average_pool(self, lines, window, stride, padding):
        return functional.avg_pool1d(lines, window, stride, padding, count_include_pad=False)

    def conv_transpose(self, lines, taps, stride):
        return functional.conv_transpose1d(lines, taps.reshape(1, 1, -1), stride=stride)

    def resize(self, lines, size, align_corners):
        return functional.interpolate(lines, size, mode="linear", align_corners=bool(align_corners))

    def sort(self, x, axis):
        return x.sort(axis)[0]


def accepted(function, inputs):
    """PyTorch refuses some empty tensors, and a reflection wider than its axis."""
    try:
        function(*inputs)
    except (RuntimeError, IndexError):
        return False
    return True


@seeds(quick=2, full=200)
def test_a_function_gives_what_eager_pytorch_gives(seed, backend, poisoned, record_property):
    for attempt in range(100):
        program, lib = RandomProgram(2 * 10**6 + seed * 100 + attempt), TorchLibrary()
        program.steps = [step._replace(weights=torch.tensor(step.weights)) for step in program.steps]

        def function(*inputs, program=program, lib=lib):
            return program(lib, *inputs)

        calls = ([*map(torch.tensor, program.feeds(*pair).values())] for pair in program.lengths)
        if len(calls := [inputs for inputs in calls if accepted(function, inputs)]) > 3:
            break
    assert len(calls) > 3
    # Each question that PyTorch asks of a size may cost a graph, and past its limit it would run eagerly.
    with torch._dynamo.config.patch(recompile_limit=len(calls), fail_on_recompile_limit_hit=True):
        fast = torch.compile(function, backend="tileweld", fullgraph=True, options={"backend": backend})
        for inputs in calls:
            for got, want in zip(fast(*inputs), function(*inputs), strict=True):
                assert_close(got, want, f"at {[x.shape for x in inputs]} of {program}")
    record_property("cases", len(calls))
