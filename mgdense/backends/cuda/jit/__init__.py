"""Generates and compiles kernels, with the headers that they all share."""
