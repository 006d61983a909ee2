"""What would travel to a worker with a function or a graph."""

from __future__ import annotations

from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

_PYTHON = ("builtins", "collections", "copyreg", "functools", "operator", "_operator", "types")
PURE_PACKAGES = frozenset(("dask", "numpy", "mgdense", "cloudpickle", "toolz", "cytoolz", *_PYTHON))


class _Visitor(cloudpickle.Pickler):  # type: ignore[misc]
    """Lists the objects that it meets, and writes nothing."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=lambda _: None), 5, buffer_callback=lambda _: False)
        self.found: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        self.found.append(obj)
        return super().reducer_override(obj)


def contents(root: Any) -> list[Any]:
    """The objects that a pickle of `root` holds, but for Python's numbers, texts and containers."""
    visitor = _Visitor()
    with suppress(Exception):  # Dask reports what cannot be sent
        visitor.dump(root)
    return visitor.found


def package_of(item: Any) -> str:
    if (kind := type(item)) is ModuleType:
        name = getattr(item, "__name__", "")
    else:
        name = getattr(item if issubclass(kind, type | FunctionType) else kind, "__module__", "")
    return str(name).partition(".")[0]


def is_pure(graph: Any) -> bool:
    """Whether a Dask graph holds no user's code, and so would give the same values again."""
    return PURE_PACKAGES.issuperset(map(package_of, contents(graph)))
