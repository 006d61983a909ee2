"""The table of reductions. Each back end defines every kind, with the same state words."""

from __future__ import annotations

from typing import NamedTuple

from mgdense.expr.dtypes import DType

STATE_WORDS = {
    "sum": 1,
    "mean": 1,  # the sum, over the parameter
    "root_of_sum": 1,
    "scaled_norm": 3,  # sums of squares of the tiny, ordinary and huge values
    "dot": 1,  # of two arguments
    "row_dot": 1,  # the same within one row, in the arguments' own type as in BLAS
    "prod": 1,
    "all": 1,
    "any": 1,
    **dict.fromkeys(("min", "max", "nanmin", "nanmax"), 1),
    # The best value and its position. These take positions as a second argument.
    **dict.fromkeys(("argmin", "argmax", "nanargmin", "nanargmax"), 2),
    # Count, shift, mean less the shift, and squared deviations. The parameter is ddof.
    **dict.fromkeys(("var", "std", "nanvar", "nanstd"), 4),
}

MAX_WORDS = 16
"""The most state that one pass carries: a thread block's states must fit in shared memory."""


class Reducer(NamedTuple):
    kind: str
    argument: DType
    result: DType

    @property
    def words(self) -> int:
        """How many 8-byte words the state has."""
        return STATE_WORDS[self.kind]

    @property
    def arity(self) -> int:
        return 2 if "arg" in self.kind or "dot" in self.kind else 1
