"""ONNX Runtime's errors. Each is a `TileweldError` too."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from tileweld.errors import InputError, ModelError, TileweldError


class Fail(TileweldError):
    """Anything that the others don't cover."""


class InvalidArgument(InputError):
    """A wrong name, type, shape or value."""


class NoSuchFile(ModelError):
    """There is no file at that path."""


class InvalidProtobuf(ModelError):
    """The data is not an ONNX model."""


@functools.cache
def _joined(*kinds: Any) -> type[Exception]:
    kind = kinds[0]

    def reduce(self: Exception) -> Any:
        return kind, self.args

    return type(kind.__name__, kinds, {"__reduce__": reduce, "__module__": kind.__module__})


def error(kind: type[Exception], message: str, *others: type[Exception]) -> Exception:
    """A program that has swapped only the session still catches ONNX Runtime's own class, so it is that too."""
    theirs = getattr(sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state"), kind.__name__, None)
    others = (*others, theirs) if theirs else others
    return (_joined(*cast(Any, (kind, *others))) if others else kind)(message)


@contextmanager
def translated(*others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (Fail, InvalidArgument, NoSuchFile, InvalidProtobuf) as cause:
        if isinstance(cause, others or Exception):
            raise
        raise error(InvalidArgument if isinstance(cause, InputError) else Fail, str(cause), *others) from None
    except TileweldError as cause:
        kind = InvalidArgument if isinstance(cause, InputError) else Fail
        raise error(kind, str(cause), *others, *[type(cause)] * (not issubclass(kind, type(cause)))) from None
