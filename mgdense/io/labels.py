"""A table's column of text as numbers: each row's place among the distinct labels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import FLOAT64
from mgdense.io.tables import TableSource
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


def coded(table: TableSource, runtime: Runtime, missing: frozenset[str]) -> LabelSource:
    groups = [n for n, start in enumerate(table.edges[:-1]) if start < table.edges[n + 1]]
    found = runtime.map(partial(_distinct, table, missing), groups) if groups else []
    if len(labels := sorted(set().union(*found))) > MOST_LABELS:
        raise InvalidDataError(
            f"{table.stamp.path}: the column holds over {MOST_LABELS:,} different labels, such as "
            f"{labels[0][:60]!r}; name a column of classes"
        )
    return LabelSource(
        table.stamp, table.shape[:1], FLOAT64, "C", None, table.edges, table, tuple(labels)
    )


def _distinct(table: TableSource, missing: frozenset[str], group: int) -> list[str]:
    with table.reading((range(*table.edges[group : group + 2]), *map(range, table.shape[1:]))):
        found = table.words(group).unique().drop_null()[: MOST_LABELS + len(missing) + 1]
    return [label for label in found.to_pylist() if label not in missing]
