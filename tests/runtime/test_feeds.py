import array
import functools
import types

import ml_dtypes
import numpy as np
import pytest

import tileweld as tw
from support.samples import seeded

CLEAN = seeded(3, 4)


@functools.cache
def doubler(shape=(3, 4), dtype="float32", backend="vulkan-direct"):
    graph = tw.Graph()
    x = graph.input("x", shape, dtype)
    graph.output("y", tw.logical_not(x) if dtype == "bool" else x + x)
    return tw.compile(graph, backend=backend)


class Foreign:
    """Another library's tensor, which offers DLPack and nothing else."""

    def __init__(self, values, device=1):
        self.values, self.device = values, device

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


FORMS = {
    "fortran": np.asfortranarray(CLEAN),
    "negative strides": CLEAN[::-1, ::-1].copy()[::-1, ::-1],
    "every other element": np.repeat(CLEAN, 2, axis=1)[:, ::2],
    "read-only": read_only(CLEAN),
    "unaligned": np.frombuffer(b"\0" + CLEAN.tobytes(), np.float32, offset=1).reshape(3, 4),
    "big-endian": CLEAN.astype(">f4"),
    "big-endian float64": CLEAN.astype(">f8"),
    "float64": CLEAN.astype(np.float64),
    "float16": CLEAN.astype(np.float16),
    "bfloat16": CLEAN.astype(ml_dtypes.bfloat16),
    "int64": CLEAN.astype(np.int64),
    "objects": CLEAN.astype(object),
    "nested lists": CLEAN.tolist(),
    "rows": [array.array("f", row) for row in CLEAN],
    "nothing masked": np.ma.array(CLEAN),
    "dlpack": Foreign(CLEAN),
    "strided dlpack": Foreign(np.asfortranarray(CLEAN)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_result_of_a_clean_array(form, backend):
    program = doubler(backend=backend)
    for value in (FORMS[form], program.device.upload(FORMS[form], "float32")):
        result = program.run({"x": value})["y"]
        assert result.dtype == np.float32
        np.testing.assert_array_equal(result, 2 * CLEAN)


def test_a_strided_vector_and_a_broadcast_are_made_dense():
    values = seeded(14)
    np.testing.assert_array_equal(doubler((7,)).run({"x": values[::2]})["y"], 2 * values[::2])
    np.testing.assert_array_equal(doubler((7,)).run({"x": np.broadcast_to(np.float32(3), 7)})["y"], [6] * 7)


@pytest.mark.parametrize(
    ("dtype", "value", "words"),
    [
        ("float32", ["1", "2"], "text"),
        ("float32", np.array([b"1", b"2"]), "text"),
        ("float32", np.array([1, "2"], object), "Python objects"),
        ("float32", [1, None], "Python objects"),
        ("float32", [1 + 0j, 2], "complex"),
        ("float32", np.array([1, 2], "datetime64[s]"), "datetime64"),
        ("float32", [[1], [2, 3]], "rectangular"),
        ("float32", [1, 1e39], r"1e\+39 at \[1\], which overflows float32"),
        ("float32", [1, 10**400], "too large"),
        ("float32", np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ("float32", Foreign(np.ones(2), device=2), "Copy it to the CPU"),
        ("float16", [70000, 1], "overflows float16"),
        ("int32", [1, 2.5], r"2.5 at \[1\]"),
        ("int32", [np.nan, 2], "nan"),
        ("int32", [np.inf, 2], "inf"),
        ("int32", [1, 2**31], "2147483648 at"),
        ("int32", np.float32([1, 2**31]), "doesn't fit"),
        ("int32", [1, 2**70], "doesn't fit"),
        ("int32", np.uint64([1, 2**63]), "doesn't fit"),
        ("uint8", [-1, 2], "from 0 to 255"),
        ("int8", np.uint8([1, 128]), "from -128 to 127"),
        ("bool", [0, 2], "from 0 to 1"),
    ],
)
def test_a_conversion_that_changes_meaning_is_refused(dtype, value, words):
    with pytest.raises(tw.InputError, match=f"'x'.*{words}"):
        doubler((2,), dtype).run({"x": value})


@pytest.mark.parametrize(
    ("dtype", "value", "want"),
    [
        ("int32", [-(2**30), 3.0], [-(2**31), 6]),
        ("uint8", np.float64([0, 127]), [0, 254]),
        ("bool", [0, 1], [True, False]),
        ("float32", np.float64([np.nan, -np.inf]), [np.nan, -np.inf]),
    ],
)
def test_a_conversion_that_keeps_meaning_is_made(dtype, value, want):
    np.testing.assert_array_equal(doubler((2,), dtype).run({"x": value})["y"], want)


@pytest.mark.parametrize("to_host", [True, False])
def test_scalars_and_empty_tensors(backend, to_host):
    scalar, empty = doubler((), backend=backend), doubler((0, 3), backend=backend)
    for value in (1.5, np.float32(1.5), np.array(1.5), scalar.device.upload(1.5)):
        result = np.asarray(scalar.run({"x": value}, to_host=to_host)["y"])
        assert result.shape == () and result == 3
    for value in (np.zeros((0, 3)), empty.device.upload(np.zeros((0, 3)))):
        result = np.asarray(empty.run({"x": value}, to_host=to_host)["y"])
        assert result.shape == (0, 3) and result.dtype == np.float32


@pytest.mark.parametrize(
    ("want", "got", "hint"),
    [
        ((1, 4, 5, 3), (1, 3, 4, 5), r"NCHW where NHWC is wanted: pass array.transpose\(0, 2, 3, 1\)"),
        ((1, 3, 4, 5), (4, 5, 3), r"NHWC where NCHW is wanted: pass array\[None\].transpose\(0, 3, 1, 2\)"),
        ((1, 4, 5, 3), (4, 5, 3), "batch axis"),
        ((1, 4, 5, 3), (60,), "Pass that shape"),
    ],
)
def test_a_wrong_shape_gives_both_shapes_and_a_hint(want, got, hint):
    program = doubler(want)
    for value in (np.zeros(got), program.device.upload(np.zeros(got))):
        with pytest.raises(tw.InputError, match=hint) as error:
            program.run({"x": value})
        assert str(want) in str(error.value) and str(got) in str(error.value)


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        (None, "No value was given for 'x'"),
        ({"X": CLEAN}, "No value was given for 'x'. There is no input 'X'"),
        ({"x": CLEAN, "z": CLEAN}, "no input 'z'"),
        (CLEAN, "must be a dict"),
    ],
)
def test_wrong_names(feeds, words):
    with pytest.raises(tw.InputError, match=words):
        doubler().run(feeds)


def test_any_mapping_will_do():
    np.testing.assert_array_equal(doubler().run(types.MappingProxyType({"x": CLEAN}))["y"], 2 * CLEAN)


def test_uploads_keep_their_values_and_widen_again(backend):
    device = tw.devices(backend)[0]
    for dtype in ("float32", "float16", "int32", "int8", "uint8", "bool", "int64", "uint16"):
        values = np.arange(7).astype(dtype)
        back = device.upload(values).numpy()
        assert back.dtype == dtype and back.tolist() == values.tolist()
    assert device.upload(np.float64([0.5])).dtype == np.float32
    for values in (np.int64([2**31, -(2**63)]), np.uint64([2**64 - 1, 5]), np.uint32([2**32 - 1, 5])):
        np.testing.assert_array_equal(device.upload(values).numpy(), values, strict=True)
    with pytest.raises(tw.InputError, match="doesn't fit"):
        device.upload(np.int64([2**31]), "int32")


def test_a_device_array_must_match_its_program():
    with pytest.raises(tw.InputError, match="dtype='float32'"):
        doubler().run({"x": doubler().device.upload(CLEAN, "float16")})
    with pytest.raises(tw.InputError, match=r"\(opencl\).*\.numpy\(\)"):
        doubler().run({"x": tw.devices("opencl")[0].upload(CLEAN)})
