"""After a graph break, Dynamo traces each Python function that starts, and so would trace the device's kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

_Function = TypeVar("_Function", bound=Callable[..., Any])


def opaque(function: _Function) -> _Function:
    """Has Dynamo skip it, with all that it calls. The mark is on its code, so unlike a wrapper it costs no call."""
    inner: Any = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    if code := getattr(inner, "__code__", None):
        set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function
