"""Operators that users write as kernels."""

from tileweld.custom.operator import kernel
from tileweld.custom.writer import KernelWriter

__all__ = ["KernelWriter", "kernel"]
