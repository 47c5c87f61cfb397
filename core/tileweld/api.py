"""`compile` and `load`, which tie the stages together.

They import the stages late, so that a GPU's driver, which takes some tenths of a second to load, does so meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tileweld.errors import ModelError, TileweldError
from tileweld.frontends.common.contents import Contents
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import LENGTHS, Computation
from tileweld.runtime import Device, Program
from tileweld.runtime.selection import select, warm_up

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

    from tileweld.frontends.common.source import Source
    from tileweld.graph.graph import Graph
    from tileweld.model import Model

OPTIONS = ("backend", "device", "precision", "tune", "fuse", "cache")
PRECISIONS = ("float32", "float16")


def compile(
    graph: Graph | Computation,
    backend: str | None = None,
    *,
    device: Device | int | str | None = None,
    precision: str | None = None,
    tune: str = "off",
    fuse: bool = True,
    cache: bool = True,
) -> Program:
    """Compiles a graph for one device.

    Args:
        backend: A backend's name, or "auto". The default is TILEWELD_BACKEND, or else "auto".
        device: A Device, an index into `devices(backend)`, or part of a name. The default is TILEWELD_DEVICE.
        precision: "float16" stores weights and intermediates as float16, wherever that keeps the result.
            Either that or "float32" lets a loaded model compute its float64 in float32.
        tune: "rapid", "normal" or "exhaustive" searches for faster schedules. Stored results apply even with "off".
        fuse: False gives one kernel for each operator.
        cache: False neither reads nor writes the cache folder, tuning results included.
    """
    from tileweld.compiler.tuning.search import Tuner
    from tileweld.compiler.tuning.store import TuningStore
    from tileweld.graph.graph import Graph
    from tileweld.model.programs import program_of
    from tileweld.model.symbolic import SymbolicProgram

    tuner = Tuner(tune, TuningStore() if cache else None)
    if not isinstance(graph, Graph | Computation):
        raise TileweldError(f"compile takes a Graph, not {type(graph).__name__}. For an ONNX model, use tileweld.load")
    if not (precision is None or (isinstance(precision, str) and precision in PRECISIONS)):
        raise TileweldError(f"precision must be 'float16', or 'float32' or None for the graph's own, not {precision!r}")
    chosen = select(backend, device)
    fixed = functools.partial(
        program_of, device=chosen, precision=precision, fuse=bool(fuse), cache=cache, scheduler=tuner
    )
    if LENGTHS in graph.inputs or all(is_fixed(*x.shape) for x in graph.inputs.values()):
        return fixed(graph)
    return SymbolicProgram(graph.computation() if isinstance(graph, Graph) else graph, chosen, fixed)


def load(
    source: str | os.PathLike[str] | bytes | ModelProto | ExportedProgram,
    backend: str | None = None,
    *,
    device: Device | int | str | None = None,
    precision: str | None = None,
    tune: str = "off",
    fuse: bool = True,
    cache: bool = True,
) -> Model:
    """Reads an ONNX model from a path, its bytes or a ModelProto, or PyTorch's from a .pt2 file or an ExportedProgram.

    The options are those of `tileweld.compile`.
    """
    warm_up(backend, device)
    from tileweld.model import Model
    from tileweld.model.store import Store

    options = Options(backend, device, {"precision": precision, "tune": tune, "fuse": fuse, "cache": cache})
    exact = precision is None
    # Compiling tells what is wrong with any other precision.
    may_store = cache and (exact or (isinstance(precision, str) and precision in PRECISIONS))
    if not may_store or (contents := contents_of(source)) is None:
        return Model(_read(source, exact), options.compile, options.select)
    read, identity = _read_through_cache(contents, exact)
    store = identity and Store(identity, options.select, precision, bool(fuse), tune)
    return Model(read, options.compile, options.select, store)


def contents_of(source: Any) -> Contents | None:
    """None for what the program cache doesn't keep: an ExportedProgram, and a model that is larger than it."""
    from tileweld.compiler.cache import cache_limit

    if isinstance(source, Contents):
        return source
    if isinstance(source, str | os.PathLike):
        return Contents.of(Path(source), cache_limit())
    if isinstance(source, bytes | bytearray | memoryview):
        return Contents.of(bytes(source), cache_limit())
    if type(source).__name__ == "ModelProto":
        with contextlib.suppress(Exception):  # Each of protobuf's implementations has its own error beyond 2 GiB.
            if source.HasField("graph"):
                return Contents.of(source.SerializeToString(), cache_limit())
    return None


def _read_through_cache(contents: Contents, exact: bool) -> tuple[Source, tuple[str, str] | None]:
    """Also gives what identifies the model, unless its external data is too large to keep."""
    from tileweld.compiler.cache import cache_limit
    from tileweld.compiler.fingerprint import digest, readers
    from tileweld.compiler.programs import ProgramCache
    from tileweld.frontends.common.deferred import DeferredSource, Outline

    cache, key = (
        ProgramCache(),
        digest("outline", contents.digest, exact, readers("torch" if _is_pt2(contents.path) else "onnx")),
    )
    parse = functools.partial(_read, exact=exact)
    if isinstance(outline := cache.load(key), Outline) and outline.holds_for(contents):
        return DeferredSource(outline, contents, parse), (key, outline.external_digest)
    source = parse(contents)
    if contents.size + sum(piece.size for piece in contents.pieces) > cache_limit():
        return source, None
    cache.save(key, outline := Outline.of(source, contents))
    return source, (key, outline.external_digest)


def dynamic_steps() -> AbstractContextManager[None]:
    """Within it, PyTorch traces nn.LSTM, nn.GRU and nn.RNN for any number of steps. Afterwards it is as it was.

    Put it round `torch.export.export`, or round the calls of what `torch.compile` gave.
    """
    from tileweld.frontends.torch import recurrences

    return recurrences.dynamic_steps()


def _is_pt2(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() == ".pt2"


def _read(source: Any, exact: bool) -> Source:
    """Unless `exact`, float64 is narrowed."""
    kinds = {kind.__name__ for kind in type(source).__mro__ if kind.__module__.partition(".")[0] == "torch"}
    contents = source if isinstance(source, Contents) else None
    path: Any = contents.path if contents else source
    if "ExportedProgram" in kinds or _is_pt2(path):
        if importlib.util.find_spec("torch") is None:
            raise ModelError(f"Reading {os.fspath(path)!r} needs PyTorch. Install it, or Tileweld's extra 'torch'")
        from tileweld.frontends.torch import exported

        return (
            exported.read_file(Path(path), exact, contents) if _is_pt2(path) else exported.read_program(source, exact)
        )
    is_bytes = isinstance(source, bytes | bytearray | memoryview)
    if contents or is_bytes or isinstance(source, str | os.PathLike) or type(source).__name__ == "ModelProto":
        from tileweld.frontends.onnx.source import read

        return read(source, exact)
    if "Module" in kinds:
        raise ModelError(
            f"{type(source).__name__} is a PyTorch module, which has no graph until it is traced. Call it through "
            'torch.compile(module, backend="tileweld"), or load torch.export.export(module, example_inputs)'
        )
    raise ModelError(f"load takes a path, bytes, an onnx.ModelProto or an ExportedProgram, not {type(source).__name__}")


@dataclass(frozen=True)
class Options:
    """What `load` was given. A pickled Model takes them along, and chooses its device where it lands."""

    backend: str | None
    device: Device | int | str | None
    others: dict[str, Any]

    def compile(self, graph: Graph | Computation) -> Program:
        return compile(graph, self.backend, device=self.device, **self.others)

    def select(self) -> Device:
        return select(self.backend, self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.device, Device):
            return Options, (self.device.backend, self.device.index, self.others)
        return Options, (self.backend, self.device, self.others)
