"""The columns that a file has, and those that `columns=` and `exclude=` ask for."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mgdense.arrays.columns.names import format_labels
from mgdense.errors import InvalidDataError, Remedy
from mgdense.layout import Shape

Columns = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Schema:
    """What a file holds, as `ctx.schema` gives it."""

    path: Path
    columns: tuple[str, ...]
    """Every column's name, or else its number as text. A vector has one column."""
    types: tuple[str, ...]
    """Each column's stored type, such as "float32", "int64" or "text"."""
    index: tuple[str, ...] = ()
    """The columns that hold row labels, which `read` gives only if `columns=` names them."""
    attributes: tuple[str, ...] = ()
    """The attributes of an HDF5 or Zarr array that `read` neither applies nor keeps."""
    is_empty: bool = False
    """Whether the metadata says that there are no rows. A text file has no such metadata."""
    format: str = ""

    @property
    def is_named(self) -> bool:
        """Whether the columns outside the index have names, and not only numbers."""
        data = tuple(name for name in self.columns if name not in self.index)
        return numbered(len(data)) != data and numbered(len(self.columns)) != self.columns

    def select(self, columns: Columns | None = None, exclude: Columns | None = None) -> list[int]:
        """The positions in `self.columns` of those that `read` gives for these arguments."""
        names = self.columns
        data = [j for j, name in enumerate(names) if name not in self.index]
        positions: dict[str, list[int]] = {}
        for j, name in enumerate(names):
            positions.setdefault(name, []).append(j)

        def find(keys: Any) -> list[int]:
            return [j for key in (keys if np.ndim(keys) else [keys]) for j in find_one(key)]

        def find_one(key: Any) -> list[int]:
            if isinstance(key, str) and key in positions:
                return positions[key]
            if not isinstance(key, str) or key.removeprefix("-").isdecimal():
                number = int(key) if isinstance(key, str) else operator.index(key)
                if -len(data) <= number < len(names):
                    return [data[number] if number < 0 else number]
            known = f"its {len(names)} are {format_labels(names)}"
            raise InvalidDataError(f"{self.path} has no column {key!r}; {known}", code="no_column")

        unwanted = set() if exclude is None else set(find(exclude))
        return [j for j in (data if columns is None else find(columns)) if j not in unwanted]


@dataclass(frozen=True)
class Selection:
    columns: Columns | None = None
    exclude: Columns | None = None
    positions: tuple[int, ...] | None = None
    """For one part of a table: its own numbers of the columns that were picked from the whole."""

    @property
    def everything(self) -> bool:
        return self.columns is None and self.exclude is None

    @property
    def vector(self) -> bool:
        return self.columns is not None and not np.ndim(self.columns)

    def among(self, schema: Schema) -> list[int]:
        if self.positions is not None:
            return list(self.positions)
        picked = schema.select(self.columns, self.exclude)
        if self.vector and len(picked) != 1:
            raise InvalidDataError(
                f"columns={self.columns!r} names {len(picked)} columns of {schema.path}, not 1"
            )
        return picked


def numbered(count: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(map(str, range(count)))


def column_names(names: tuple[str, ...] | None, shape: Shape) -> tuple[str, ...]:
    """An array's names, or else numbers. A vector or a scalar has one column."""
    return names or numbered(shape[1] if len(shape) > 1 else 1)


def excluding(*names: str) -> Remedy:
    return Remedy("leave it out with {exclude}, or list the others in {columns}", exclude=[*names])


def not_numeric(path: Path, kind: object, *names: str) -> InvalidDataError:
    """The error for some columns, of which the first holds `kind`."""
    fault = f"{path}: the column {names[0]!r} holds {kind}, not numbers"
    return InvalidDataError(fault, excluding(*names), code="not_numeric")
