"""Kernels that reduce a block, along an axis or a row at a time."""
