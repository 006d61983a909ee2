"""Reads and writes files: one module for each format."""
