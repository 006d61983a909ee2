"""The handle that users hold: a table, some of its columns, and an Array of row numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.handle import unwrapped
from mgdense.errors import ShapeError
from mgdense.layout import Layout
from mgdense.ops import views

if TYPE_CHECKING:
    import pyarrow as pa

    from mgdense.io.keys.table import KeyTable


class Keys:
    """Columns of any type, such as identifiers, that `mg.write` puts beside an Array's rows.

    `ctx.read_keys` and `ctx.askeys` make them. `keys["name"]` and `keys[["a", "b"]]` pick columns.
    A mask, indices or a slice picks rows, as it does of an Array and at the cost of an int64
    vector. The values stay in their file until they are written, so it must not change.

    >>> keys = ctx.askeys({"id": ["007", "008", None]})
    >>> keys[ctx.asarray([5.0, -1.0, 2.0]) > 0].compute().to_pydict()
    {'id': ['007', None]}
    """

    def __init__(self, table: KeyTable, rows: Array) -> None:
        self._table, self._rows = table, rows

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns' names."""
        return tuple(self._table.schema.names)

    @property
    def types(self) -> tuple[str, ...]:
        """Each column's type, named as in `Schema.types`."""
        return self._table.type_names()

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        columns = ", ".join(f"{field.name!r}: {field.type}" for field in self._table.schema)
        return f"<mgdense.Keys {len(self):,} rows, {columns}>"

    def __iter__(self) -> Any:
        raise TypeError("Keys cannot be iterated; keys.compute() gives a PyArrow table")

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise TypeError(
            "Keys are not an array; pick their rows with the mask or indices that pick the "
            "array's, as in keys[mask], give them to mg.write, or use keys.compute()"
        )

    def __getitem__(self, key: Any) -> Keys:
        names = [key] if isinstance(key, str) else key
        if isinstance(names, list) and names and all(isinstance(name, str) for name in names):
            if absent := [name for name in names if name not in self.columns]:
                raise KeyError(f"there is no column {absent[0]!r}; the keys have {self.columns}")
            return Keys(self._table.picked([*map(self.columns.index, names)]), self._rows)
        if not isinstance(key, slice) and (isinstance(key, tuple) or np.ndim(key) != 1):
            got = f"shape {key.shape}" if hasattr(key, "shape") else repr(key)
            raise IndexError(
                f"Keys take names, a slice, or a vector of flags or of row numbers, got {got}; "
                "use a list for one row, and ravel() for a matrix. To split or shuffle keys, do "
                "that to ctx.arange(len(keys)), and index them with the result"
            )
        return Keys(self._table, self._aligned_with(key)[key])

    def _aligned_with(self, key: Any) -> Array:
        """The row numbers in a mask's blocks, so that a large file is read block by block."""
        if not isinstance(key, Array) or key.dtype != bool or key.shape != self._rows.shape:
            return self._rows
        runtime, (rows, mask) = unwrapped((self._rows, key))
        if mask.layout.axis != 0:
            return self._rows
        return Array(runtime, views.relayout(rows, Layout(rows.shape, 0, mask.layout.parts)))

    def with_columns(self, names: Sequence[str]) -> Keys:
        """The same keys under `names`, one for each column. It runs nothing.

        >>> ctx.askeys({"id": [7]}).with_columns(["customer"]).columns
        ('customer',)
        """
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"with_columns takes a list of names, got {names!r}")
        if len(names) != len(self.columns):
            raise ShapeError(f"the keys have {len(self.columns)} columns, got the names {names!r}")
        return Keys(self._table.renamed(names), self._rows)

    def as_index(self) -> Keys:
        """The same keys as row labels, which `mg.write` stores as a pandas index in Parquet.

        >>> ids = ctx.askeys({"id": [7, 3]}).as_index()
        >>> mg.write({"id": ids, "x": ctx.ones(2)}, "indexed.parquet", overwrite=True)
        >>> ctx.schema("indexed.parquet").index
        ('id',)
        """
        return Keys(self._table.as_index(), self._rows)

    def compute(self) -> pa.Table:
        """All the values as a PyArrow table, which the client reads and must have room for.

        >>> ctx.askeys({"id": ["a", "b"]})[[1, 1, 0]].compute()["id"].to_pylist()
        ['b', 'b', 'a']
        """
        return self._table.values(self._rows.compute(), {})
