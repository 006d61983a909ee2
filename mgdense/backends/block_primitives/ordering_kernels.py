"""A former name, until its users have changed."""

from mgdense.backends.block_primitives.line_kernels import LineKernels as FiberKernels

__all__ = ["FiberKernels"]
