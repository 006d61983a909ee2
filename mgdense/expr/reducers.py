"""What a reducer is. `mgdense/reducers.py` defines them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mgdense.expr.dtypes import DType, HostArray

State = tuple[HostArray, ...]
"""The fields of a state. The last axis of each runs over the elements of the result."""
_REDUCERS: dict[tuple[Any, ...], Any] = {}


class Reducer(ABC):
    """Reduces values to a state of 8-byte words. States merge, and then give the results."""

    arity: ClassVar[int] = 1
    finishes_exactly: ClassVar[bool] = True
    """Whether `finish` gives the bits that the C++ struct's does."""
    results: tuple[str, ...]
    """The names of its results, by which `find` looks it up."""
    identity: tuple[Any, ...]
    """The state of no values. A field is a NumPy scalar or a vector."""
    cuda: str
    """The C++ struct with the same words."""
    wide: DType
    """The type in which it takes its values, which is its first parameter."""
    _parameters: tuple[Any, ...]

    def __new__(cls, wide: DType, *others: Any) -> Any:
        """Equal parameters give the same object, so that a plan's key is quick to compare."""
        new = super().__new__(cls)
        new.wide, new._parameters = wide, (wide, *others)
        return _REDUCERS.setdefault((cls, wide, *others), new)

    def __reduce__(self) -> Any:
        return type(self), self._parameters

    @classmethod
    def forms(cls, argument: DType, wide: DType) -> list[Reducer]:
        """This reducer, with each choice of its parameters, for values of a type."""
        return [cls(wide)]

    @abstractmethod
    def tile(self, axis: int, *matrices: HostArray) -> State:
        """The state of one tile, reduced along `axis`."""

    def merge(self, a: State, b: State) -> State:
        return (a[0] + b[0],)

    def finish(self, state: State, parameter: float, result: int) -> Any:
        return state[0]

    @cached_property
    def words(self) -> int:
        return sum(map(np.size, self.identity))


class Reduction(NamedTuple):
    """One of a reducer's results, converted to `dtype`."""

    reducer: Reducer
    result: int
    dtype: DType

    @property
    def name(self) -> str:
        return self.reducer.results[self.result]
