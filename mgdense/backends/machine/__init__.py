"""Finds the GPUs and the memory that this process may use."""
