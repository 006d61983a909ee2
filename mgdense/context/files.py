"""The methods of `Context` that open files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from mgdense.arrays.array import Array
from mgdense.context.constructors import Constructors
from mgdense.context.options import check_flag
from mgdense.expr.dtypes import HostArray
from mgdense.io.common.columns import Columns, Schema, Selection
from mgdense.io.keys.public import Keys
from mgdense.io.reading import Reader
from mgdense.io.storage.paths import PathLike
from mgdense.layout import Order, Partition, Parts


class FileReaders(Constructors):
    def read(
        self,
        path: PathLike,
        *,
        columns: Columns | None = None,
        exclude: Columns | None = None,
        format: str | None = None,
        dataset: str | None = None,
        decode: bool | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        encoding: str | None = None,
        empty_rows: Literal["skip", "nan"] | None = None,
        totals: Literal["skip", "keep"] | None = None,
        dtype: DTypeLike | None = None,
        partition: Partition = "rows",
        order: Order | None = None,
        parts: Parts | None = None,
        widen: bool = True,
    ) -> Array:
        """Opens a file, or a folder or glob of parts, of which each worker reads its share.

        A text file is parsed now. Any other is read whenever it is needed, until `persist()`.
        `columns` and `exclude` take names or numbers; one column that is not in a list gives a
        vector. `format` says what the suffix does not. `dataset` picks an array in a container, and
        `decode=False` leaves its stored values unscaled and unmasked. With `widen=False` and no
        `dtype`, a file in half precision stays so.

        A text file's first lines usually show how it is written. Where they do not, give
        `delimiter` (such as ";"), `decimal` ("." or ","), `thousands` (",", ".", " " or "'"),
        `header` (whether the first row holds names), `skip_rows` (the number of lines above the
        table), `encoding` (such as "cp1252"; UTF-8 by default), `empty_rows` ("skip" or "nan") or
        `totals` ("skip" or "keep", for rows that may sum up the others).

        `partition`, `order` and `parts` say how it is cut into blocks, as in `asarray`.

        >>> mg.write(ctx.eye(3).with_columns(["a", "b", "c"]), "table.parquet", overwrite=True)
        >>> ctx.read("table.parquet", exclude="b").columns
        ('a', 'c')
        """
        check_flag("widen", widen)
        options = {
            "format": format,
            "dataset": dataset,
            "decode": decode,
            "delimiter": delimiter,
            "decimal": decimal,
            "thousands": thousands,
            "header": header,
            "skip_rows": skip_rows,
            "encoding": encoding,
            "empty_rows": empty_rows,
            "totals": totals,
        }
        return Reader(self._runtime, path, options).array(
            Selection(columns, exclude),
            None if dtype is None else np.dtype(dtype),
            widen,
            lambda shape, kind, own: self._layout(
                shape, kind, partition, order or own, parts, of_file=True
            ),
        )

    def read_labels(
        self,
        path: PathLike,
        column: Columns | None = None,
        *,
        exclude: Columns | None = None,
        missing: str | Sequence[str] | None = None,
        parts: Parts | None = None,
        **options: Any,
    ) -> tuple[Array, HostArray]:
        """Reads a CSV or Parquet column of text now, as `codes, labels`.

        `labels` holds the distinct texts, sorted. `codes` is a float64 vector of each row's index
        in it, with NaN where the label is missing. `column` and `exclude` must leave one column.
        `missing` replaces the texts that stand for no label, such as NA. `options` are those of
        `read` for a text file.

        It reads the column twice, and stores `codes` in `parts` blocks.

        >>> mg.write(ctx.askeys({"tree": ["oak", "ash", None]}), "trees.parquet", overwrite=True)
        >>> codes, labels = ctx.read_labels("trees.parquet", "tree")
        >>> codes.compute().tolist(), labels.tolist()
        ([1.0, 0.0, nan], ['ash', 'oak'])
        """
        return Reader(self._runtime, path, options).labels(
            Selection(column, exclude),
            missing,
            lambda shape, kind: self._layout(shape, kind, "rows", "C", parts),
        )

    def read_keys(self, path: PathLike, columns: Columns, **options: Any) -> Keys:
        """Opens columns of any type in a CSV or Parquet file or folder, for `mg.write` to carry.

        `columns` are names or numbers. `options` are `format` and those of `read` for a text file,
        and the same ones give the same rows. A text file's rows are counted now, and its cells
        stay text. The values are read when they are written, so the file must not change.

        >>> from pathlib import Path
        >>> _ = Path("people.csv").write_text("id,age\\n007,41\\n008,\\n009,29\\n")
        >>> keys, age = ctx.read_keys("people.csv", "id"), ctx.read("people.csv", columns="age")
        >>> known = np.isfinite(age)
        >>> mg.write({"id": keys[known], "age": age[known]}, "known.csv", overwrite=True)
        >>> Path("known.csv").read_text().split()
        ['"id","age"', '"007",41', '"009",29']
        """
        table = Reader(self._runtime, path, options).keys(columns)
        return Keys(table, self.arange(table.height))

    def schema(self, path: PathLike, *, dtype: DTypeLike | None = None, **options: Any) -> Schema:
        """The columns of a file, folder or glob: their names and stored types, and its index.

        It reads only metadata, or the first lines of text, whose columns are "text" or "float64"
        by their first rows. `dtype` and `options` are those of `read` that say how to open a file.

        >>> mg.write({"id": ctx.askeys({"id": ["a"]}), "x": ctx.ones(1)}, "mixed.parquet")
        >>> schema = ctx.schema("mixed.parquet")
        >>> schema.columns, schema.types
        (('id', 'x'), ('text', 'float64'))
        """
        reader = Reader(self._runtime, path, options)
        return reader.schema(None if dtype is None else np.dtype(dtype))

    def askeys(self, values: Any) -> Keys:
        """`Keys` from a small frame or dict of columns, such as the names of classes.

        `values` is whatever `pyarrow.table` takes. All of it goes to each block that is written.

        >>> names = ctx.askeys({"kind": ["ash", "birch"]})
        >>> names[ctx.asarray([1, 0, 1])].compute()["kind"].to_pylist()
        ['birch', 'ash', 'birch']
        """
        from mgdense.io.keys.opening import memory_table

        table = memory_table(values)
        return Keys(table, self.arange(table.height))
