"""NumPy's functions on arrays."""
