"""Joins, reshapes, and arrays that follow from their positions."""
