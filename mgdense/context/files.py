"""The methods of `Context` that open files."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from mgdense.arrays.array import Array
from mgdense.arrays.handle import unwrapped
from mgdense.context.constructors import Constructors
from mgdense.context.options import check_flag
from mgdense.errors import InvalidDataError, Remedy, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64, HostArray, held, widened
from mgdense.expr.nodes import Node
from mgdense.io.common.columns import Columns, Schema, Selection
from mgdense.io.common.requests import ReadRequest
from mgdense.io.common.source import as_wanted
from mgdense.io.formats import TEXT, load
from mgdense.io.keys.public import Keys
from mgdense.io.reading import call_reader
from mgdense.io.storage.paths import PathLike
from mgdense.layout import Layout, Order, Partition, Parts, resized
from mgdense.ops import views
from mgdense.primitives.sources import Read

_open = partial(call_reader, "open_source")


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
        runtime, selection = self._runtime, Selection(columns, exclude)
        asked = None if dtype is None else held(dtype)
        found, source = _open(runtime, path, options, ReadRequest(selection, asked))
        if count := source.skipped_rows:
            logging.getLogger("mgdense.read").info("%s: %d rows are left out", found.path, count)
        wanted = (widened if widen else held)(source.dtype) if asked is None else asked
        final = wanted if dtype is None else np.dtype(dtype)
        values = partial(as_wanted, source, final, dtype is not None)
        if found.parts or found.format.is_table or source.selected or selection.everything:
            layout = self._layout(
                source.shape, wanted, partition, order or source.order, parts, of_file=True
            )
            node = Node(layout, wanted, Read((), values()))
            share = runtime.tuning.parsed_share
            if found.format is TEXT and node.nbytes <= share * runtime.memory():
                node = evaluator.persist(runtime, node)
            return Array(runtime, node, source.columns)
        if len(source.shape) != 2:
            raise ShapeError(
                f"{found.path} has shape {source.shape}, and only a matrix has columns to pick"
            )
        picks = selection.among(replace(source.schema(), path=found.path))
        shape = resized(source.shape, 1, len(picks))[: 2 - selection.vector]
        layout = self._layout(shape, wanted, partition, order or source.order, parts, of_file=True)
        rows = layout.parts if layout.axis == 0 else source.shape[:1]
        whole = Node(Layout(source.shape, 0, rows, source.order), wanted, Read((), values(picks)))
        picked = Array(runtime, whole, source.columns)[:, picks[0] if selection.vector else picks]
        return Array(runtime, views.relayout(unwrapped(picked)[1], layout), picked.columns)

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
        from mgdense.io.labels import encode

        request = ReadRequest(Selection(column, exclude), FLOAT64, purpose="labels")
        found, table = _open(self._runtime, path, options, request)
        if table.shape[1:] not in ((), (1,)):
            raise InvalidDataError(
                f"{found.path} gives {table.shape[1]} columns, and labels are one",
                "name it with {columns:column=}",
                Remedy("if labels were split at their spaces, give {delimiter}", delimiter=","),
            )
        marks = load(found.format.reader).MISSING_LABELS if missing is None else missing
        marks = frozenset([marks] if isinstance(marks, str) else marks)
        source, labels = encode(table, self._runtime, marks)
        layout = self._layout(source.shape, source.dtype, "rows", "C", parts)
        codes = evaluator.persist(self._runtime, Node(layout, source.dtype, Read((), source)))
        return Array(self._runtime, codes), np.array(labels, str)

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
        from mgdense.io.keys.opening import file_table

        wanted: Any = columns if np.ndim(columns) else [columns]
        if columns is None or not len(wanted):
            raise InvalidDataError(
                f"read_keys needs the names or numbers of columns, got {columns!r}"
            )
        request = ReadRequest(Selection(wanted), FLOAT64, purpose="keys")
        found, source = _open(self._runtime, path, options, request)
        table = file_table(found.path, source)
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
        request = ReadRequest(dtype=None if dtype is None else np.dtype(dtype))
        found, schema = call_reader("read_schema", self._runtime, path, options, request)
        return replace(cast(Schema, schema), format=found.format.name)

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
