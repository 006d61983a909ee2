"""A table's column of text as numbers: each row's position among the distinct labels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import FLOAT64
from mgdense.io.common.source import FileSource
from mgdense.io.common.tables import TableSource
from mgdense.io.parts.stack import Part, StackSource, parts_of
from mgdense.runtime.base import Runtime

MOST_LABELS = 1000


@dataclass(frozen=True)
class LabelSource(TableSource):
    table: TableSource
    labels: tuple[str, ...]

    kind = "a table"

    def decode(self, group: int, columns: range) -> pa.Table:
        codes = pc.index_in(self.table.words(group), pa.array(self.labels, pa.string()))
        return pa.table({"code": codes})


def encode(
    table: FileSource, runtime: Runtime, missing: frozenset[str]
) -> tuple[FileSource, tuple[str, ...]]:
    """The codes and the labels of one table, or of a stack of them."""
    parts = parts_of(table)
    keys = {run.constant for _, (run,) in parts if run.first is None}
    groups = [
        (source, group)
        for source, (run,) in parts
        if run.first is not None and isinstance(source, TableSource)
        for group, (top, bottom) in enumerate(pairwise(source.edges))
        if top < bottom
    ]
    found = runtime.map(partial(_unique_labels, missing), groups) if groups else []
    if len(labels := tuple(sorted(keys.union(*found) - missing - {None}))) > MOST_LABELS:
        raise InvalidDataError(
            f"{table.path}: the column holds over {MOST_LABELS:,} different labels, such as "
            f"{labels[0][:60]!r}; name a column of classes"
        )
    codes = {label: code for code, label in enumerate(labels)}
    parts = tuple(
        Part(_codes(source, labels), (run._replace(constant=codes.get(run.constant, np.nan)),))
        for source, (run,) in parts
    )
    if isinstance(table, StackSource):
        return replace(table, shape=table.shape[:1], columns=None, parts=parts), labels
    return parts[0].source, labels


def _codes(table: FileSource, labels: tuple[str, ...]) -> LabelSource:
    assert isinstance(table, TableSource)
    return LabelSource(
        table.version, table.shape[:1], FLOAT64, "C", None, table.edges, table, labels
    )


def _unique_labels(missing: frozenset[str], job: tuple[TableSource, int]) -> list[str]:
    table, group = job
    with table.reading((range(*table.edges[group : group + 2]), *map(range, table.shape[1:]))):
        found = table.words(group).unique().drop_null()[: MOST_LABELS + len(missing) + 1]
    return list(found.to_pylist())
