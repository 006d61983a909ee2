"""What would travel to a worker with a function or a graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pickle import PickleBuffer
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

_PYTHON = ("builtins", "collections", "copyreg", "functools", "operator", "_operator", "types")
PURE_PACKAGES = frozenset(("dask", "numpy", "mgdense", "cloudpickle", "toolz", "cytoolz", *_PYTHON))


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
    if (kind := type(item)) is ModuleType:
        name = getattr(item, "__name__", "")
    else:
        name = getattr(item if issubclass(kind, type | FunctionType) else kind, "__module__", "")
    return str(name).partition(".")[0]


def is_pure(graph: Any) -> bool:
    """Whether a Dask graph holds no user's code, and so would give the same values again."""
    return PURE_PACKAGES.issuperset(map(package_of, contents(graph)))
