"""Finds the integers that a matrix of floats has rounded, which opening a file may not show."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import mgdense as mg
from mgdense.cli import inputs

_EXACT, _LARGEST_INTEGER = 2.0**53, 2.0**64
_BATCH_ROWS = 1 << 20


def check(args: argparse.Namespace, given: mg.Array, kept: mg.Array) -> None:
    """Parquet may lack statistics, and a text file is judged by its first rows alone."""
    if args.dtype or given.dtype != np.float64 or not kept.size or _stores_only_floats(args):
        return
    x, sizes = inputs.as_matrix(given), abs(inputs.as_matrix(kept))
    # Flags, since one NaN would hide a column's largest value.
    is_large, may_be_integer = mg.compute(
        ((sizes >= _EXACT) & (sizes < np.inf)).any(axis=0),
        ((sizes >= _EXACT) & (sizes <= _LARGEST_INTEGER)).any(axis=0),
    )
    if not is_large.any():
        return
    ctx = mg.Context.of(x)
    names = x.columns or inputs.names_of(inputs.read_named(ctx, args))
    for j in np.flatnonzero(is_large).tolist():
        if (cells := _cells(ctx, args, names[j], given.ndim == 1)) is None:
            if may_be_integer[j]:
                print(
                    f"mgdense: the column {names[j]!r} holds values above 2**53; if they are "
                    "integers, float64 has rounded them",
                    file=sys.stderr,
                )
        elif (value := _first_rounded(cells[abs(x[:, j]) >= _EXACT], args.thousands)) is not None:
            raise mg.InvalidDataError(
                f"{args.file}: the column {names[j]!r} holds {value}, which float64 would round; "
                f"carry it unchanged with --keep {names[j]!r}, leave it out with --exclude, or "
                "accept that with --dtype float64"
            )


def _stores_only_floats(args: argparse.Namespace) -> bool:
    """Saves a pass over the files whose header settles it."""
    if args.format or not args.file.is_file():
        return False
    with suppress(ValueError, OSError, pa.ArrowException):
        if args.file.suffix == ".npy":
            return bool(np.load(args.file, mmap_mode="r").dtype.kind == "f")
        if args.file.suffix == ".parquet":
            kinds = (getattr(x, "value_type", x) for x in pq.read_schema(args.file).types)
            return all(
                pa.types.is_floating(x) or x in (pa.string(), pa.large_string()) for x in kinds
            )
    return False


def _cells(ctx: mg.Context, args: argparse.Namespace, name: str, is_vector: bool) -> mg.Keys | None:
    """A column as it is stored. None for other formats than CSV and Parquet, and within a list."""
    try:
        cells = ctx.read_keys(args.file, name, **inputs.label_options(args))
    except mg.InvalidDataError:
        return None
    # The values of a list are numbered, and such a number would pick another column.
    return cells if is_vector or name in cells.columns or name.startswith("-") else None


def _first_rounded(cells: mg.Keys, thousands: str | None) -> str | None:
    for top in range(0, len(cells), _BATCH_ROWS):
        # Several, if columns share a name.
        for column in cells[top : top + _BATCH_ROWS].compute().columns:
            if pa.types.is_floating(column.type) or pa.types.is_nested(column.type):
                continue
            is_text = pa.types.is_string(column.type)
            texts = pc.utf8_trim_whitespace(column.cast(pa.string()))
            texts = pc.replace_substring(texts, thousands, "") if thousands else texts
            whole = texts.filter(pc.match_substring_regex(texts, r"^[-+]?[0-9]+([.,]0*)?$"))
            for text in whole.to_pylist():
                exact = Decimal(text.replace(",", "."))
                # Some writers pad a float's shortest digits with zeros.
                is_padded = is_text and exact == Decimal(repr(float(exact)))
                if exact != Decimal(float(exact)) and not is_padded:
                    return str(text)
    return None
