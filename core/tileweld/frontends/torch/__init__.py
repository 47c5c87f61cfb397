"""Reads graphs of ATen operators. `steps` and `converters` import no PyTorch, so a pickled Model needs none."""
