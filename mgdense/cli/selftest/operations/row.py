"""What a row of the table holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mgdense.cli.selftest.operands import Operands

# The error allowed in each type, relative to the value plus the result's mean magnitude.
EXACT = {"float32": 0.0, "float64": 0.0}
ROUNDED = {"float32": 3e-5, "float64": 1e-11}
SINGLE = dict.fromkeys(ROUNDED, ROUNDED["float32"])
TF32 = {**ROUNDED, "float32": 1e-2}
SOLVED = {"float32": 1e-3, "float64": 1e-8}
ITERATED = {"float32": 3e-3, "float64": 1e-3}

Computation = Callable[[Operands], Any]


class Operation(NamedTuple):
    name: str
    tolerance: dict[str, float]
    ours: Computation
    """Gives a result, or a tuple of results."""
    numpy: Computation | None = None
    """The same from NumPy operands. If it is `None`, `ours` is given those too."""
    covers: str = ""
    """The public names whose speed the row stands for. The survey times each row that has any."""
    in_selftest: bool = True

    @property
    def reference(self) -> Computation:
        return self.numpy or self.ours


def timed(
    covers: str,
    tolerance: dict[str, float],
    ours: Computation,
    numpy: Computation | None = None,
    detail: str = "",
) -> Operation:
    """A row for the survey alone, so that `selftest` compiles no kernel for it.

    Its name is the first of those that it covers, and any `detail`.
    """
    name = ", ".join(filter(None, (covers.split()[0], detail)))
    return Operation(name, tolerance, ours, numpy, covers, in_selftest=False)


def applied(function: Any, operands: str, **options: Any) -> Computation:
    """`function` of the operands with these names."""
    return lambda d: function(*(getattr(d, name) for name in operands.split()), **options)
