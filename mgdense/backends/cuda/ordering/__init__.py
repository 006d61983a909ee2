"""Kernels that count, select, sort and scan."""
