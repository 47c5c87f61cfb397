"""Random ONNX models over sequences of lengths, against ONNX Runtime."""

import functools

import numpy as np
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as refusals

import tileweld as tw
from support.differential import seeds, specialize
from support.onnx_cases import model, onnxruntime_run
from support.random_programs import RandomProgram, assert_close


class Name:
    """A value of the model. A size is an int64 vector of one element, and has Python's arithmetic."""

    def __init__(self, lib, name, rank):
        self.lib, self.name, self.rank = lib, name, rank

    def _with(self, op_type, other, order=1):
        return self.lib.node(op_type, *[self, self.lib.sizes([other])][::order])

    __add__ = __radd__ = functools.partialmethod(_with, "Add")
    __mul__ = __rmul__ = functools.partialmethod(_with, "Mul")
    __sub__, __rsub__ = functools.partialmethod(_with, "Sub"), functools.partialmethod(_with, "Sub", order=-1)
    __floordiv__, __mod__ = functools.partialmethod(_with, "Div"), functools.partialmethod(_with, "Mod")


class OnnxLibrary:
    def __init__(self):
        self.nodes, self.constants = [], {}

    def node(self, op_type, *inputs, rank=None, **attributes):
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, [x.name for x in inputs], [name], **attributes))
        return Name(self, name, max(x.rank for x in inputs) if rank is None else rank)

    def constant(self, value):
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants[name := f"constant{len(self.constants)}"] = array
        return Name(self, name, np.ndim(value))

    def sizes(self, sizes):
        parts = [size if isinstance(size, Name) else self.constant([size]) for size in sizes]
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)

    def scalar(self, size):
        return self.node("Squeeze", self.sizes([size]), self.sizes([0]), rank=0)

    def __getattr__(self, name):
        plain = {"add": "Add", "multiply": "Mul", "maximum": "Max", "tanh": "Tanh", "exp": "Exp"}
        return functools.partial(self.node, plain[name])

    def larger(self, a, b):
        return self.node("Max", self.sizes([a]), self.sizes([b]))

    def smaller(self, a, b):
        return self.node("Min", self.sizes([a]), self.sizes([b]))

    def shape(self, x):
        whole = self.node("Shape", x, rank=1)
        return [self.node("Gather", whole, self.sizes([axis])) for axis in range(x.rank)]

    def matmul(self, a, b):
        return self.node("MatMul", a, b, rank=max(a.rank, b.rank) - (min(a.rank, b.rank) == 1))

    def softmax(self, x, axis):
        return self.node("Softmax", x, axis=axis)

    def cumsum(self, x, axis):
        return self.node("CumSum", x, self.constant(axis))

    def reshape(self, x, shape):
        return self.node("Reshape", x, self.sizes(shape), rank=len(shape), allowzero=int(-1 not in shape))

    def permute(self, x, axes):
        return self.node("Transpose", x, perm=axes)

    def concat(self, parts, axis):
        return self.node("Concat", *parts, axis=axis)

    def expand(self, x, shape):
        return self.node("Expand", x, self.sizes(shape))

    def number(self, size):
        return self.as_float(self.scalar(size))

    def arange(self, start, count):
        return self.node("Range", *map(self.scalar, (start, start + count, 1)), rank=1)

    def as_float(self, x):
        return self.node("Cast", x, to=TensorProto.FLOAT)

    def where_below(self, indices, size, x, fill):
        return self.node("Where", self.node("Less", indices, self.scalar(size)), x, self.constant(np.float32(fill)))

    def wrapped_gather(self, x, indices, axis):
        return self.node("Gather", x, indices % self.shape(x)[axis], axis=axis)

    def reduce(self, kind, x, axis):
        return self.node(f"Reduce{kind.title()}", x, self.sizes([axis]))

    def pad(self, x, axis, before, after, mode, fill):
        widths = [width if at == axis else 0 for width in (before, after) for at in range(x.rank)]
        return self.node("Pad", x, self.sizes(widths), self.constant(np.float32(fill)), mode=mode)

    def slice(self, x, axis, start, stop, step):
        bounds = (0 if start is None else start, 2**63 - 1 if stop is None else stop, axis, step)
        return self.node("Slice", x, *(self.sizes([each]) for each in bounds))

    def flip(self, x, axis):
        return self.slice(x, axis, -1, -(2**63), -1)

    def conv(self, lines, taps, stride, padding):
        return self.node("Conv", lines, self.constant(taps.reshape(1, 1, -1)), strides=[stride], pads=[padding] * 2)

    def max_pool(self, lines, window, stride, padding):
        return self.node("MaxPool", lines, kernel_shape=[window], strides=[stride], pads=[padding] * 2)

    def average_pool(self, lines, window, stride, padding):
        return self.node("AveragePool", lines, kernel_shape=[window], strides=[stride], pads=[padding] * 2)

    def conv_transpose(self, lines, taps, stride):
        return self.node("ConvTranspose", lines, self.constant(taps.reshape(1, 1, -1)), strides=[stride])

    def resize(self, lines, size, align_corners):
        absent, sizes = Name(self, "", 0), self.sizes([*self.shape(lines)[:2], size])
        mode = "align_corners" if align_corners else "half_pixel"
        return self.node("Resize", lines, absent, absent, sizes, mode="linear", coordinate_transformation_mode=mode)

    def sort(self, x, axis):
        values = self.node("TopK", x, self.shape(x)[axis], axis=axis, largest=0)
        self.nodes[-1].output.append(f"{values.name} places")
        return values


def as_onnx(program):
    lib, shapes = OnnxLibrary(), {f"x{at}": shape for at, shape in enumerate(program.layout("n", "m"))}
    results = program(lib, *(Name(lib, name, len(shape)) for name, shape in shapes.items()))
    inputs = {name: (np.float32, shape) for name, shape in shapes.items()}
    return model(lib.nodes, inputs, lib.constants, " ".join(x.name for x in results), opset=18)


def expected(source, feeds):
    """None where ONNX Runtime refuses, as it does some empty tensors and a reflection wider than its axis."""

    try:
        return onnxruntime_run(source, feeds)
    except (refusals.Fail, refusals.InvalidArgument, refusals.RuntimeException):
        return None


@seeds(quick=6, full=420)
def test_a_model_gives_what_onnx_runtime_gives(seed, backend, poisoned, record_property):
    for attempt in range(100):
        program = RandomProgram(10**6 + seed * 100 + attempt)
        source = as_onnx(program)
        cases = [(pair, wanted) for pair in program.lengths if (wanted := expected(source, program.feeds(*pair)))]
        if len(cases) > 3:
            break
    assert len(cases) > 3
    with tw.load(source, backend) as loaded:
        for number, (pair, wanted) in enumerate(cases):
            if number == 2 and seed % 5 == 0:
                specialize(functools.partial(loaded.run, program.feeds(*pair)))
            for name, got in loaded.run(program.feeds(*pair), to_host=bool(seed % 2)).items():
                assert_close(got, wanted[name], f"{name} at {pair} of {program}")
    record_property("cases", len(cases))
