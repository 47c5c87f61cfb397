"""From a source of graphs to Programs: which shapes to compile for, and one cache of what was compiled."""

from tileweld.model.model import Model

__all__ = ["Model"]
