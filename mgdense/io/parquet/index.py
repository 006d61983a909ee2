"""The pandas index of a table, which reading leaves out and replacing must not erase."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from mgdense.errors import InvalidDataError
from mgdense.io.common.columns import Schema
from mgdense.io.common.row_labels import UNNAMED_INDEX
from mgdense.io.parquet.footer import Column, footer_of, reader_of, schema_of
from mgdense.io.storage.versions import FileVersion


def index_names(parts: Collection[Schema]) -> list[str]:
    """The index of a table in parts. An unnamed one that some part lacks only numbers the rows."""
    counts = Counter(name for part in parts for name in part.index)
    return [x for x, n in counts.items() if n == len(parts) or not UNNAMED_INDEX.fullmatch(x)]


def check_index_is_kept(target: Path, parts: Sequence[Path], written: Collection[str]) -> None:
    versions = []
    for path in parts:
        with suppress(InvalidDataError, OSError):  # a damaged file may be replaced
            if not schema_of(version := FileVersion.of(path, len(parts))).is_empty:
                versions.append(version)
    for name in index_names([*map(schema_of, versions)]):
        if name not in written and _is_informative(versions, name):
            raise InvalidDataError(
                f"{target} has a pandas index, {name!r}, which replacing it would lose; write it "
                "too, with Keys.as_index(), or give drop_index=True"
            )


def _is_informative(versions: Sequence[FileVersion], name: str) -> bool:
    """Whether an index holds anything but, with no name, the numbers of the rows."""
    if UNNAMED_INDEX.fullmatch(name):
        firsts = [_counter_start(version, _column(version, name)) for version in versions]
        return None in firsts or 0 not in firsts
    columns = ((footer_of(version), _column(version, name)) for version in versions)
    # A tool that rewrites a file may leave pandas's note of a range that no longer fits it.
    return any(
        x is not None and (isinstance(x.leaf, int) or len(x.leaf) == footer.metadata.num_rows)
        for footer, x in columns
    )


def _column(version: FileVersion, name: str) -> Column | None:
    return next((x for x in footer_of(version).columns if x.name == name), None)


def _counter_start(version: FileVersion, column: Column | None) -> int | None:
    """The first of its values, if they are integers that rise by one."""
    if column is None or isinstance(column.leaf, range) or not pa.types.is_integer(column.kind):
        return None
    with reader_of(version) as reader:
        values = reader.read_all([column.leaf])[0].to_numpy()
    return int(values[0]) if values.dtype.kind != "f" and (np.diff(values) == 1).all() else None
