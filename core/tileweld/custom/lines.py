"""Finds the user's own line, for errors."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from tileweld.errors import GraphError, TileweldError

_LIBRARIES = sys.stdlib_module_names | {"numpy", "tileweld"}


def _first(frames: Iterable[tuple[FrameType, int]]) -> str:
    own = (pair for pair in frames if str(pair[0].f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES)
    return next((f"{frame.f_code.co_filename}:{number}" for frame, number in own), "")


def current() -> str:
    return _first(traceback.walk_stack(sys._getframe()))


def definition(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else current()


class Mistake(GraphError):
    """It already has its line."""

    @classmethod
    def at(cls, line: str, problem: str) -> "Mistake":
        path, _, number = line.rpartition(":")
        text = traceback.FrameSummary(path, int(number or 0), "").line
        return cls(f"{line}: {problem}" + (f"\n    {text}" if text else ""))


@contextmanager
def blaming(function: object, advice: str = "") -> Iterator[None]:
    """Gives whatever a user's function raises the line at which it did."""
    try:
        yield
    except Mistake:
        raise
    except Exception as error:
        line = _first(reversed(list(traceback.walk_tb(error.__traceback__)))) or definition(function)
        problem = str(error) if isinstance(error, TileweldError) else f"{type(error).__name__}: {error}"
        raise Mistake.at(line, problem + advice) from error
