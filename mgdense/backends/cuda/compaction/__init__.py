"""Kernels that keep the flagged elements, in order."""
