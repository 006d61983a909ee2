"""Former names, until their users have changed."""

from mgdense.backends.block_primitives.line_kernels import Combine, Digit, identity
from mgdense.expr.work import BlockPrimitive as Routine

__all__ = ["Combine", "Digit", "Routine", "identity"]
