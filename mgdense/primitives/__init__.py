"""The operations, each with its layout, key, placement and lowering. See `plan/primitive.py`."""
