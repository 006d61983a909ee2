"""Frozen values that every layer shares: expression nodes, operation tables, block work."""
