"""Rewrites that leave only what a device can do."""

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.passes.dead_code import remove_dead_code
from tileweld.blueprint.passes.fallbacks import expand_fallbacks
from tileweld.blueprint.passes.rounding import pin_rounding
from tileweld.blueprint.passes.vectors import split_vectors

__all__ = ["legalize"]


def legalize(blueprint: Blueprint, capabilities: Capabilities) -> Blueprint:
    blueprint = expand_fallbacks(blueprint, capabilities)
    if capabilities.reassociates:
        blueprint = pin_rounding(blueprint)
    blueprint = split_vectors(blueprint, capabilities.vector_width)
    return remove_dead_code(blueprint)
