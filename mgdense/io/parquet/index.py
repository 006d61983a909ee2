"""The pandas index of a table, which reading leaves out and replacing must not erase."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from mgdense.errors import InvalidDataError
from mgdense.io.parquet.footer import UNNAMED_INDEX, Column, footer_of, reader_of
from mgdense.io.parquet.opening import heading
from mgdense.io.storage.versions import Stamp


def index_names(stamps: Sequence[Stamp]) -> list[str]:
    """Of a table in these parts. One that stores no unnamed index has plain row numbers."""
    headings = list(map(heading, stamps))
    headings = [own for own in headings if own.has_rows] or headings
    counts = Counter(name for own in headings for name in own.names if name in own.index)
    return [x for x, n in counts.items() if n == len(headings) or not UNNAMED_INDEX.fullmatch(x)]


def check_index_is_kept(target: Path, parts: Sequence[Path], written: Collection[str]) -> None:
    stamps = []
    for path in parts:
        with suppress(InvalidDataError, OSError):  # a damaged file may be replaced
            if heading(stamp := Stamp.of(path, len(parts))).has_rows:
                stamps.append(stamp)
    for name in index_names(stamps):
        if name not in written and _says_something(stamps, name):
            raise InvalidDataError(
                f"{target} has a pandas index, {name!r}, which replacing it would lose; write it "
                "too, from ctx.read_stored(path), or give drop_index=True"
            )


def _says_something(stamps: Sequence[Stamp], name: str) -> bool:
    """Whether an index holds anything but, with no name, the numbers of the rows."""
    if UNNAMED_INDEX.fullmatch(name):
        firsts = [_first_counted(stamp, _column(stamp, name)) for stamp in stamps]
        return None in firsts or 0 not in firsts
    columns = ((footer_of(stamp), _column(stamp, name)) for stamp in stamps)
    # A tool that rewrites a file may leave pandas's note of a range that no longer fits it.
    return any(
        x is not None and (isinstance(x.leaf, int) or len(x.leaf) == footer.metadata.num_rows)
        for footer, x in columns
    )


def _column(stamp: Stamp, name: str) -> Column | None:
    return next((x for x in footer_of(stamp).columns if x.name == name), None)


def _first_counted(stamp: Stamp, column: Column | None) -> int | None:
    """The first of its values, if they are integers that rise by one."""
    if column is None or isinstance(column.leaf, range) or not pa.types.is_integer(column.kind):
        return None
    with reader_of(stamp) as reader:
        values = reader.read_all([column.leaf])[0].to_numpy()
    return int(values[0]) if values.dtype.kind != "f" and (np.diff(values) == 1).all() else None
