"""Decides the type in which each tensor of a plan is stored."""

from dataclasses import replace

import numpy as np

from tileweld.blueprint.capabilities import Capabilities
from tileweld.errors import LimitError
from tileweld.fusion.body import Parameter
from tileweld.fusion.dataflow import Edge, Group, Plan
from tileweld.graph.dtypes import FLOAT16, FLOAT32
from tileweld.graph.primitives import Contraction, Gather


def with_storage(plan: Plan, capabilities: Capabilities) -> Plan:
    if plan.half:
        # A row's statistics and a lone scale cost no bandwidth, and would overflow or lose too much.
        swept = {edge for group in plan.groups for edge in group.writes if edge.size == group.body.positions > 1}
        swept -= set(plan.results)
        plan = replace(plan, groups=tuple(_narrowed(group, swept) for group in plan.groups))
    for group in plan.groups:
        for edge, dtype in group.stored:
            _check_size(edge, dtype, capabilities)
    return plan


def _narrowed(group: Group, swept: set[Edge]) -> Group:
    body = group.body
    operands = (each.op for step in body.steps if isinstance(step.op, Contraction | Gather) for each in step.inputs)
    weights = {group.reads[op.index] for op in operands if isinstance(op, Parameter) and op.constant}
    reads, writes = (
        tuple(FLOAT16 if edge.dtype == FLOAT32 and (edge in swept or edge in weights) else edge.dtype for edge in edges)
        for edges in (group.reads, group.writes)
    )
    half = body.root is not None and isinstance(body.root.op, Contraction)
    return replace(group, body=replace(body, read_types=reads, write_types=writes, half=half))


def _check_size(edge: Edge, dtype: np.dtype, capabilities: Capabilities) -> None:
    size, limit = -(-edge.size * dtype.itemsize // 16) * 16, capabilities.max_buffer_bytes
    if size > limit:
        raise LimitError(
            f"{edge} takes {size:,} bytes, and the device's buffers hold at most {limit:,}. "
            "Use a smaller batch, float16, or another device."
        )
