"""What the process that `background.py` starts does: it compiles a general variant's kernels for exact lengths."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tileweld import kernels
from tileweld.blueprint.capabilities import Capabilities
from tileweld.compiler.codegen import KernelCompiler
from tileweld.compiler.fingerprint import toolchain
from tileweld.executable import Code
from tileweld.fusion import Body, Group
from tileweld.fusion.body import Parameter
from tileweld.graph.primitives import Iota
from tileweld.graph.sizes import Lengths, is_fixed
from tileweld.kernels import Schedule
from tileweld.runtime.selection import select
from tileweld.runtime.session import Built


class Request(NamedTuple):
    backend: str
    device: int
    capabilities: Capabilities
    toolchain: str
    cache: bool
    lengths: Lengths
    #: By a dispatch's number.
    kernels: Mapping[int, tuple[Group, Schedule]]


def _may_fold_differently(general: Body, exact: Body) -> bool:
    """Counting to 1 gives a constant, and a compiler's own arithmetic may round otherwise than the device's."""
    pairs = zip(general.steps, exact.steps, strict=True)
    return any(isinstance(old.op, Iota) and not is_fixed(old.size) and new.size == 1 for old, new in pairs)


def _schedules(group: Group, schedule: Schedule, exact: Group, compiler: KernelCompiler) -> Sequence[Schedule]:
    """Those with the general kernel's bits. The best guess comes first."""
    capabilities = compiler.device.capabilities
    if _may_fold_differently(group.body, exact.body) or not all(step.size for step in exact.body.steps):
        return []
    return [*kernels.specialized(group.body, schedule, exact.body, capabilities)]


def _launch_once(compiler: KernelCompiler, group: Group, built: Built) -> None:
    """A driver for the CPU compiles at a kernel's first launch, and keeps the result in a cache of its own."""
    session, body, capabilities = compiler.session, group.body, compiler.device.capabilities
    reads = {step.op.index: step.shape for step in body.steps if isinstance(step.op, Parameter)}
    sizes = [kernels.layout(body, capabilities, at).nbytes(reads[at]) for at in range(len(reads))]
    sizes += [4 * max(step.size for step in body.writes) + 4 * len(body.range_checks)] * len(body.writes)
    sizes += [4 * len(body.range_checks)] * 2 * bool(body.range_checks)
    sizes += [4]  # The number of a repeated kernel's launch.
    buffers = tuple(session.allocate(size) for size in sizes[: built.code.signature.buffers])
    for buffer, size in zip(buffers, sizes, strict=False):
        session.open().write(buffer, np.zeros(size, np.uint8))
    session.open().record([built.code.launch(built.handle, buffers)], (), ()).run((), ())
    session.synchronize()


def specialize(request: Request) -> dict[int, tuple[Code, bytes | None, Schedule]]:
    """By a dispatch's number: its code, the driver's binary, and its schedule. Any that is left out stays general."""
    if hasattr(os, "nice"):
        os.nice(10)
    device = select(request.backend, request.device).with_capabilities(request.capabilities)
    if toolchain(device) != request.toolchain:
        raise OSError("another process finds another device, or other code")
    started, done = {}, {}
    with KernelCompiler(device, request.cache) as compiler:
        for group, schedule in request.kernels.values():
            if (group.body, schedule) not in started:
                exact = replace(group, body=group.body.at(request.lengths))
                for best in _schedules(group, schedule, exact, compiler)[:1]:
                    started[group.body, schedule] = exact, best, compiler.build(exact, best)
        for recipe, (exact, best, future) in started.items():
            built, _ = future.result()
            if not built.spills:
                if device.software:
                    _launch_once(compiler, exact, built)
                done[recipe] = built.code, compiler.session.open().binary(built.handle), best
    recipes = {number: (group.body, schedule) for number, (group, schedule) in request.kernels.items()}
    return {number: done[recipe] for number, recipe in recipes.items() if recipe in done}
