"""Reads an ExportedProgram, or the .pt2 file of one."""

import io
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import fx
from torch._export.utils import _get_shape_env_from_gm
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from tileweld.errors import ModelError
from tileweld.frontends.common.contents import Contents
from tileweld.frontends.torch import reader
from tileweld.frontends.torch.arrays import to_array
from tileweld.frontends.torch.decompositions import decompositions
from tileweld.frontends.torch.dims import dims_of
from tileweld.frontends.torch.float64 import float64_nodes
from tileweld.frontends.torch.guards import guard_steps
from tileweld.frontends.torch.host import staged
from tileweld.frontends.torch.reader import info_of, is_number, tensors_of, value_of
from tileweld.frontends.torch.routine import Routine
from tileweld.frontends.torch.steps import Ref, Step


def read_file(path: Path, exact: bool, contents: Contents | None = None) -> Routine:
    """If the file has been read already, it takes its `contents`."""
    try:
        with io.BytesIO(contents.data) if contents else path.open("rb") as file:
            program = torch.export.load(file)
    except OSError as error:
        raise ModelError(f"{str(path)!r} can't be read: {error.strerror}. Check the path") from None
    except Exception as error:  # PyTorch raises many kinds, from its zip reader and its deserializer.
        raise ModelError(
            f"PyTorch {torch.__version__} can't read {str(path)!r}: {_first_line(error)}. "
            "Save it again with torch.export.save"
        ) from error
    # PyTorch 2.10 loads a derived Dim, such as 2 * n, as if it were a symbol, and then fails to decompose the program.
    ranges = getattr(_get_shape_env_from_gm(program.graph_module), "var_to_range", {})
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]
    return read_program(program, exact, copy=False)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def read_program(program: torch.export.ExportedProgram, exact: bool, copy: bool = True) -> Routine:
    """Unless `exact`, float64 is narrowed. With `copy`, the weights aren't those of the module that was exported."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
        own_guards = list(program._guards_code)
        try:
            program = program.run_decompositions(decompositions())
        except (RuntimeError, AssertionError) as error:
            raise ModelError(
                f"PyTorch {torch.__version__} can't decompose the program: {_first_line(error)}"
            ) from error
    graph = program.graph
    reader.prepare(graph, dense_inputs=True)
    on_host = {node.name for node in float64_nodes(graph)} if exact else set()
    faults = _faults(program)
    if faults:
        raise ModelError(
            f"The model needs what Tileweld lacks: {'; '.join(faults)}. "
            'torch.compile(module, backend="tileweld") leaves such parts to PyTorch'
        )
    whole = _routine(program, own_guards, copy)
    if on_host or (exact and any(x.dtype == torch.float64 for x in tensors_of(*graph.find_nodes(op="placeholder")))):
        numbers = {node.name for node in graph.nodes if is_number(node)}
        values = [node for node in graph.nodes if is_number(node) or torch.is_tensor(value_of(node))]
        return staged(whole, {node.name: info_of(node.name, node) for node in values}, numbers, on_host)
    if checks := [Ref(step.name) for step in whole.steps if step.kind == "_assert_async"]:
        tensors = [node.name for node in graph.output_node().all_input_nodes if not is_number(node)]
        checked = [Step(name, "after.python", (Ref(name), checks), {}) for name in tensors]
        return replace(whole, steps=[*whole.steps, *checked])
    return whole


def _routine(program: torch.export.ExportedProgram, own_guards: list[str], copy: bool) -> Routine:
    graph, stored = program.graph, {**program.state_dict, **program.constants}
    given, inputs, weights = [], [], {}
    for spec, node in zip(program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind != InputKind.USER_INPUT:
            if node.users:
                array = to_array(stored[spec.target])
                weights[node.name] = array.copy("K") if copy else array
        else:
            given.append(node)
            if not isinstance(spec.arg, ConstantArgument):
                inputs.append(node)
    steps = guard_steps(program, given, own_guards)
    steps += [reader.step_of(node) for node in graph.nodes if node.op == "call_function"]
    outputs, aliases = {}, {}
    for at, node in enumerate(graph.output_node().args[0]):
        if isinstance(node, fx.Node):
            name = f"{node.name}_{at}" if node.name in outputs else node.name
            outputs[name], aliases[name] = info_of(name, node), node.name
    if not outputs:
        raise ModelError("The exported program gives no tensor. Export a module that returns one")
    infos = {node.name: info_of(node.name, node) for node in inputs}
    numbers = [node.name for node in inputs if is_number(node)]
    dims = dims_of([node for node in inputs if not is_number(node)])
    return Routine(infos, numbers, dims, weights, steps, outputs, aliases)


def _faults(program: torch.export.ExportedProgram) -> list[str]:
    faults, tried = [], dict[str, str]()
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            faults.append(f"an update of {spec.target!r} in place")
    for node in program.graph.nodes:
        if node.op == "call_function":
            faults.append(reader.lacks(node, tried))
        elif node.op == "placeholder":
            faults += [f"{fault}, as in {node.name!r}" for x in tensors_of(node) if (fault := reader.unfit(x))]
    return list(dict.fromkeys(filter(None, faults)))
