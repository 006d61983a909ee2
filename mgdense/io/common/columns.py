"""The columns that `columns=` and `exclude=` ask for."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError

Columns = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Heading:
    """A table's columns, before any is picked."""

    names: tuple[str, ...]
    index: frozenset[str] = frozenset()
    has_rows: bool = True


@dataclass(frozen=True)
class Selection:
    columns: Columns | None
    exclude: Columns | None

    @property
    def everything(self) -> bool:
        return self.columns is None and self.exclude is None

    @property
    def vector(self) -> bool:
        return self.columns is not None and not np.ndim(self.columns)

    def among(self, names: Sequence[str], path: Path, index: Collection[str] = ()) -> list[int]:
        """Names in `index` come last, and are read only if `columns` asks for them."""
        count = sum(name not in index for name in names)
        places: dict[str, list[int]] = {}
        for number, name in enumerate(names):
            places.setdefault(name, []).append(number)

        def find(keys: Any) -> list[int]:
            return [n for key in (keys if np.ndim(keys) else [keys]) for n in find_one(key)]

        def find_one(key: Any) -> list[int]:
            if isinstance(key, str) and key in places:
                return places[key]
            if not isinstance(key, str) or key.removeprefix("-").isdecimal():
                number = int(key) if isinstance(key, str) else operator.index(key)
                if -count <= number < len(names):
                    return [number + count * (number < 0)]
            shown = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
            raise InvalidDataError(f"{path} has no column {key!r}; its {len(names)} are {shown}")

        unwanted = set() if self.exclude is None else set(find(self.exclude))
        wanted = range(count) if self.columns is None else find(self.columns)
        picked = [number for number in wanted if number not in unwanted]
        if self.vector and len(picked) != 1:
            raise InvalidDataError(
                f"columns={self.columns!r} names {len(picked)} columns of {path}, not 1"
            )
        return picked


def numbered(count: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(map(str, range(count)))


def how_to_exclude(*names: str) -> str:
    options = " ".join(f"--exclude {name!r}" for name in names)
    return f"leave it out with exclude={list(names)!r} ({options}), or list the others in columns="
