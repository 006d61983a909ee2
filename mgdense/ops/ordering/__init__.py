"""Expressions that order, count or scan rows and columns."""
