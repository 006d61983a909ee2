"""Parquet, through PyArrow."""

from mgdense.io.parquet.opening import (
    MISSING_LABELS,
    heading,
    list_lengths,
    open_keys,
    open_labels,
    open_source,
    spread_names,
)
from mgdense.io.parquet.reader import ParquetSource
from mgdense.io.parquet.writer import prepare

__all__ = [
    "MISSING_LABELS",
    "ParquetSource",
    "heading",
    "list_lengths",
    "open_keys",
    "open_labels",
    "open_source",
    "prepare",
    "spread_names",
]
