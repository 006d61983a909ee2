"""A former name, until its users have changed."""

from mgdense.expr.work import BlockPrimitive as Routine

__all__ = ["Routine"]
