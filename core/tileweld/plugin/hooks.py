"""The hooks that a plugin may implement. A plugin is a module named in the `tileweld` entry-point group.

The module states the interface that it was written for, as a number of its own: `TILEWELD_INTERFACE = 1`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pluggy

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.ir import Blueprint
from tileweld.plugin.backend import Backend

#: Plugins written for this interface or an earlier one are accepted.
INTERFACE_VERSION = 2

hookspec = pluggy.HookspecMarker("tileweld")
hookimpl = pluggy.HookimplMarker("tileweld")

Rewrite = Callable[[Blueprint, Capabilities], Blueprint]


@hookspec
def tileweld_backends() -> Iterable[Backend]:
    """Gives the plugin's backends. One whose name is already taken is reported and left out."""
    raise NotImplementedError


@hookspec
def tileweld_rewrites() -> Iterable[Rewrite]:
    """Gives functions that rewrite every blueprint, for every backend, before the core's own passes.

    They run in the order of their plugins' names, and must keep a blueprint's meaning, buffers and results.
    """
    raise NotImplementedError


@hookspec
def tileweld_onnx_converters() -> Mapping[tuple[str, str], Callable[..., Any]]:
    """Gives converters for ONNX operators that Tileweld lacks, by (domain, operator type).

    A converter takes a `tileweld.plugin.OnnxNode`, and returns the node's output tensor, or a sequence of them.
    """
    raise NotImplementedError
