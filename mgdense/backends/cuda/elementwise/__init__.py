"""Kernels that evaluate elementwise work into an array."""
