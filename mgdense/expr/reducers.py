"""What a reducer is. `mgdense/reducers.py` defines them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mgdense.expr.dtypes import DType, HostArray

State = tuple[HostArray, ...]
"""The fields of a state. The last axis of each runs over the elements of the result."""


@dataclass(frozen=True)
class Reducer(ABC):
    """A state of 8-byte words, which merges, and from which one or more results follow."""

    wide: DType
    """The type in which it takes its values."""
    arity: ClassVar[int] = 1

    @classmethod
    def forms(cls, argument: DType, wide: DType) -> list[Reducer]:
        """This reducer, with each choice of its parameters, for values of a type."""
        return [cls(wide)]

    @property
    @abstractmethod
    def results(self) -> tuple[str, ...]:
        """The names that it is found by."""

    @property
    @abstractmethod
    def identity(self) -> tuple[Any, ...]:
        """The state of no values. A field is a NumPy scalar or a vector."""

    @property
    @abstractmethod
    def cuda(self) -> str:
        """The C++ struct with the same words."""

    @abstractmethod
    def tile(self, axis: int, *matrices: HostArray) -> State: ...

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...

    def finish(self, state: State, parameter: float, result: int) -> Any:
        return state[0]

    @cached_property
    def words(self) -> int:
        return sum(map(np.size, self.identity))


class Reduction(NamedTuple):
    """One of a reducer's results, as a type."""

    reducer: Reducer
    result: int
    dtype: DType

    @property
    def name(self) -> str:
        return self.reducer.results[self.result]
