"""Copies between the GPU and the host or other libraries."""
