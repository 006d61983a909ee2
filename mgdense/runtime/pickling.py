"""What would travel to a worker with a function or a graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pickle import PickleBuffer
from types import FunctionType
from typing import Any

import cloudpickle

_PYTHON = ("builtins", "collections", "copyreg", "functools", "operator", "_operator", "types")
_PURE_PACKAGES = frozenset(
    ("dask", "numpy", "mgdense", "cloudpickle", "toolz", "cytoolz", *_PYTHON)
)


class _Visitor(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, visit: Callable[[Any], None]) -> None:
        super().__init__(_Nowhere(), 5, buffer_callback=lambda _: False)
        self._visit = visit

    def reducer_override(self, obj: Any) -> Any:
        self._visit(obj)
        return super().reducer_override(obj)


class _Nowhere:
    def write(self, data: bytes | PickleBuffer) -> None:
        """Only the objects that the pickler meets are of interest."""


def contents(root: Any) -> list[Any]:
    """The objects that a pickle of `root` holds, but for Python's numbers, texts and containers."""
    found: list[Any] = []
    with suppress(Exception):  # Dask reports what cannot be sent
        _Visitor(found.append).dump(root)
    return found


def package_of(item: Any) -> str:
    named = item if isinstance(item, type | FunctionType) else type(item)
    return str(named.__module__).partition(".")[0]


def is_pure(graph: Any) -> bool:
    """Whether a Dask graph holds no user's code, and so would give the same values again."""
    return _PURE_PACKAGES.issuperset(map(package_of, contents(graph)))
