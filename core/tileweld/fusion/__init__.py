"""Decides what runs together: simplifies a graph, fits it to a device, and groups its operators into kernels."""

from tileweld.fusion.body import Body
from tileweld.fusion.dataflow import Edge, Group, Plan
from tileweld.fusion.planning import plan
from tileweld.fusion.storage import with_storage

__all__ = ["Body", "Edge", "Group", "Plan", "plan", "with_storage"]
