"""The `Array` that users hold, and the public functions of arrays."""
