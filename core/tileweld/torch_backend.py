"""`torch.compile(module, backend="tileweld")`. PyTorch finds `backend` by its entry point."""

import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tileweld import api
from tileweld.errors import ModelError, TileweldError
from tileweld.frontends.onnx.network import TensorInfo
from tileweld.frontends.onnx.types import INT64
from tileweld.frontends.torch.arrays import to_array, to_tensor
from tileweld.frontends.torch.decompositions import check_one_hots, decompositions
from tileweld.frontends.torch.partition import Part, Partition
from tileweld.frontends.torch.routine import network_of
from tileweld.frontends.torch.weights import Frozen, Watched
from tileweld.graph.sizes import MAX_LENGTH
from tileweld.model import Model

log = logging.getLogger("tileweld")

#: The options that each of torch.compile's modes stands for. A run is always one replay, as with CUDA graphs.
_MODES = {"reduce-overhead": {}, "max-autotune": {"tune": "normal"}, "max-autotune-no-cudagraphs": {"tune": "normal"}}
#: A weight that has changed before so many calls in a row is sent with each call, and no longer compiled in.
_RESTLESS = 8
#: Comparing so many bytes takes longer than many a model's run.
_SLOW_TO_COMPARE = 2**23
_warned: set[str] = set()


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compiles one graph of Dynamo's. The options are those of `tileweld.compile`, `fallback` and `freeze`."""
    if mode is not None and mode not in _MODES:
        raise TileweldError(f"mode must be one of {', '.join(map(repr, ('default', *_MODES)))}, not {mode!r}")
    given = {**_MODES.get(mode or "", {}), **(options or {})}
    fallback, watch = given.pop("fallback", True), Frozen if given.pop("freeze", False) else Watched
    if unknown := given.keys() - {*api.OPTIONS}:
        known = ", ".join(map(repr, (*api.OPTIONS, "fallback", "freeze")))
        raise TileweldError(f"There is no option {', '.join(sorted(map(repr, unknown)))}. The options are: {known}")
    chosen = api._Options(given.pop("backend", None), given.pop("device", None), given)
    api.warm_up(chosen.backend, chosen.device)

    bare: list[Callable[..., Any]] = []

    def compile_aten(aten: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        partition = Partition(aten, _weights(), exact=given.get("precision") is None)
        if partition.lacking and not fallback:
            raise ModelError(
                f"The model needs what Tileweld lacks: {'; '.join(partition.lacking)}. "
                'Without "fallback": False, that runs in PyTorch'
            )
        for lacking in partition.lacking:
            _warn_once(f"Tileweld lacks {lacking}. That runs in PyTorch, on the CPU")
        joined = partition.joined(lambda part: _Runner(part, chosen, watch)).forward
        if not partition.lacking and len(inputs) == len(examples) and _needs_no_wrapper():
            bare.append(joined)
        return make_boxed_func(joined)

    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    was_enabled = torch.is_grad_enabled()
    is_enabled = switches[-1].args[0] if switches else was_enabled
    results = [getattr(node, "meta", {}).get("example_value") for node in module.graph.output_node().args[0]]
    tracked = [at for at, x in enumerate(results) if getattr(x, "requires_grad", False)]
    sources = [at for at, x in enumerate(examples) if getattr(x, "requires_grad", False)]
    # PyTorch must trace no backward graph, and keep nothing for one.
    if differentiates := _differentiates(module):
        _detach_results(module.graph, tracked)
    else:
        for node in switches:
            module.graph.erase_node(node)
    check_one_hots(module.graph)
    module.recompile()
    with torch.set_grad_enabled(was_enabled and differentiates):
        run = aot_autograd(fw_compiler=compile_aten, decompositions=decompositions())(module, examples)
    if bare and not any(map(is_traceable_wrapper_subclass, (*examples, *results))):
        run = bare[0]
    if not sources or not (was_enabled or switches):
        return run if is_enabled == was_enabled else functools.partial(_with_gradients, run, [], [], [], is_enabled)
    inner = [at for at in sources if not examples[at].is_leaf]
    return functools.partial(_with_gradients, run, sources, inner, tracked, is_enabled)


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        log.warning("%s", message)


def _differentiates(module: fx.GraphModule) -> bool:
    """Whether it takes a derivative itself, as `torch.func.grad` does. The gradient mode then matters."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    names = {getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.nodes}
    return not names.isdisjoint(("_grad_increment_nesting", "_autograd_grad", "grad", "backward"))


def _detach_results(graph: fx.Graph, tracked: Sequence[int]) -> None:
    output = graph.output_node()
    with graph.inserting_before(output):
        results = (graph.call_method("detach", (x,)) if at in tracked else x for at, x in enumerate(output.args[0]))
        output.args = (tuple(results),)


def _weights() -> set[int]:
    """The positions of the modules' own tensors among the graph's inputs, unless the graph writes them."""
    found = torch._guards.TracingContext.get().fw_metadata
    return {
        at for at in found.static_input_indices if at < len(found.input_info) and not found.input_info[at].mutates_data
    }


def _needs_no_wrapper() -> bool:
    """Whether AOTAutograd has nothing to do around a call. Its wrappers take time for every weight even then."""
    found = torch._guards.TracingContext.get().fw_metadata
    writes = any(each.mutates_data or each.mutates_metadata for each in found.input_info)
    plain = all(each.output_type.name == "non_alias" and not each.dynamic_dims for each in found.output_info)
    return plain and not (writes or found.tokens or torch.is_autocast_enabled("cpu"))


def _with_gradients(
    run: Callable[..., Any], sources: list[int], inner: list[int], tracked: list[int], is_enabled: bool, *args: Any
) -> Any:
    """Each result that would have a gradient in PyTorch gets one that raises. So does an input that was overwritten."""
    versions = [args[at]._version for at in inner]
    with torch.no_grad():
        results = list(run(*args))
    dirty = [args[at] for at, version in zip(inner, versions, strict=True) if args[at]._version != version]
    if tracked or dirty:
        with torch.enable_grad():
            marked = _NoBackward.apply([results[at] for at in tracked], dirty, *[args[at] for at in sources])
        for at, x in zip(tracked, marked, strict=False):
            results[at] = x
    torch.set_grad_enabled(is_enabled)
    return results


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], dirty: list[torch.Tensor], *sources: torch.Tensor) -> Any:
        context.mark_dirty(*dirty)
        return (*(x.detach() for x in results), *dirty)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise TileweldError(
            'The "tileweld" backend of torch.compile is for inference, and computes no gradients. '
            "Train with the module itself, or with another backend"
        )


@dataclass
class _Loaded:
    """A part with one module's weights."""

    model: Model
    watch: Frozen
    owners: list[weakref.ref[torch.Tensor]]
    #: For each weight that changed just before this was made: before how many calls in a row it has.
    streaks: Counter[int] = field(default_factory=Counter)


class _Runner:
    """Runs a part. Dynamo has one graph for all modules of a class, so this has a Model for each one's weights."""

    __name__ = "part"

    def __init__(self, part: Part, options: api._Options, watch: type[Frozen]) -> None:
        self._part, self._options, self._watch = part, options, watch
        self._tensors, self._first = (
            [info.name for info in part.tensors],
            len(part.tensors + part.integers + part.numbers),
        )
        self._outputs = [(info.name, turn) for (_, info), turn in zip(part.outputs, part.turns, strict=True)]
        self._restless: set[int] = set()
        self._loaded: dict[Hashable, _Loaded] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        part, weights = self._part, self._steady(args)
        if (loaded := self._loaded.get(self._watch.key(weights))) is not None and loaded.watch.holds(weights):
            loaded.streaks.clear()
        else:
            loaded = self._load(args)
        feeds = dict(zip(self._tensors, map(to_array, args), strict=False))
        for info, n in zip(part.integers, args[len(self._tensors) : self._first], strict=False):
            if abs(n) > MAX_LENGTH:
                feeds[f"{info.name}large"], n = np.array(n), 0
            feeds[info.name] = np.empty((max(n, 0), max(-n, 0), 0), bool)
        for at, info in enumerate(part.numbers, self._first - len(part.numbers)):
            feeds[info.name] = np.array(args[at])
        for at in self._restless:
            feeds[part.weights[at].name] = to_array(args[self._first + at])
        arrays = loaded.model.run(feeds)
        return [_turned(to_tensor(arrays[name]), turn) for name, turn in self._outputs]

    def _steady(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        weights = args[self._first :]
        return [x for at, x in enumerate(weights) if at not in self._restless] if self._restless else weights

    def _load(self, args: Sequence[Any]) -> _Loaded:
        with self._lock:
            part, weights, streaks = self._part, self._steady(args), Counter[int]()
            places = [at for at in range(len(part.weights)) if at not in self._restless]
            for key, old in list(self._loaded.items()):
                alive = [(x, now) for owner, now in zip(old.owners, weights, strict=True) if (x := owner()) is not None]
                if alive and all(x is now for x, now in alive):
                    streaks = Counter({places[at]: old.streaks[places[at]] + 1 for at in old.watch.changed(weights)})
                if (streaks and all(x is now for x, now in alive)) or len(alive) < len(weights):
                    self._loaded.pop(key, None)
            if restless := {at for at, count in streaks.items() if count >= _RESTLESS}:
                self._restless = self._restless | restless
                self._loaded.clear()
                places, weights = [at for at in places if at not in restless], self._steady(args)
            watch, key = self._watch(weights), self._watch.key(weights)
            if isinstance(watch, Watched) and watch.compared_bytes > _SLOW_TO_COMPARE:
                _warn_once(
                    "Each call compares the weights in full, since their memory is a mapped file's or has other "
                    'holders. If they won\'t change, pass options={"freeze": True}'
                )
            large = [TensorInfo(f"{info.name}large", INT64, ()) for info in part.integers]
            numbers = [*part.numbers, *large]
            inputs = [*part.tensors, *part.integers, *numbers, *(part.weights[at] for at in self._restless)]
            constants = {part.weights[at].name: array for at, array in zip(places, watch.arrays, strict=True)}
            constants |= {info.name: np.zeros((), INT64) for info in large}
            network = network_of(inputs, constants, part.steps, part.outputs, [info.name for info in numbers])
            forget = functools.partial(_forget, weakref.ref(self), key)
            owners = [weakref.ref(x, forget) for x in weights]
            loaded = _Loaded(Model(network, self._options.compile, self._options.select), watch, owners, streaks)
            self._loaded[key] = loaded
            return loaded


def _turned(x: torch.Tensor, turn: list[int] | None) -> torch.Tensor:
    """Detached, it is no view to autograd, as PyTorch's own result isn't."""
    return x if turn is None else x.permute(turn).detach()


def _forget(runner: weakref.ref[_Runner], key: Hashable, _: object) -> None:
    """Dynamo's graph outlives a module. Its Programs go when the last of its parameters does."""
    known = {} if (alive := runner()) is None else alive._loaded
    if (loaded := known.get(key)) is not None and all(owner() is None for owner in reversed(loaded.owners)):
        known.pop(key, None)
