"""Indexing and assignment, for keys whose values are known."""
