"""Kernels for distances and nearest neighbours."""
