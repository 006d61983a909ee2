"""What a format's reader and writer are asked to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mgdense.expr.dtypes import DType
from mgdense.expr.files import Sink
from mgdense.io.common.columns import Selection
from mgdense.layout import Layout
from mgdense.runtime.execution.executor import run_each
from mgdense.tuning import DEFAULT, Tuning

Purpose = Literal["numbers", "labels", "keys"]
MAP_HERE = partial(run_each, None)


@dataclass(frozen=True)
class ReadRequest:
    selection: Selection = field(default_factory=Selection)
    """Only tables apply it. The columns of a plain array are picked from the opened Array."""
    dtype: DType | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Those of the format's own options that the user gave."""
    purpose: Purpose = "numbers"
    map: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]] = MAP_HERE
    """Runs a function on each item: on the workers, or by default in this process's threads."""
    list_lengths: Mapping[str, int] | None = None
    """Of Parquet's list columns, if they were found from all the parts of a table."""
    tuning: Tuning = DEFAULT


class WriteRequest(NamedTuple):
    path: Path
    """Where to write. It does not exist yet."""
    target: Path
    layout: Layout
    dtype: DType
    columns: tuple[str, ...] | None
    types: tuple[Any, ...]
    """Each column's type, if they come from several matrices. A piece is then a list of matrices.

    A column of keys has an Arrow field here, and is an Arrow array in a piece.
    """
    nulls: bool
    """Whether NaN is written as a missing value."""
    dataset: str | None
    drop_index: bool
    tuning: Tuning


class Prepared(NamedTuple):
    sink: Sink
    layout: Layout
    """The blocks that the sink takes."""
    finish: Callable[[], None] | None = None
    """For one worker to run once all blocks are written."""
