"""Finds the integers that a matrix of floats has rounded, which opening a file may not show."""

from __future__ import annotations

import argparse
import sys
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import mgdense as mg
from mgdense.cli import inputs

_EXACT, _LARGEST_INTEGER = 2.0**53, 2.0**64
_BATCH_ROWS = 1 << 20


def check(args: argparse.Namespace, given: mg.Array, kept: mg.Array) -> None:
    """Parquet may lack statistics, and a text file is judged by its first rows alone."""
    if args.dtype or given.dtype != np.float64 or not kept.size:
        return
    if args.file.suffix == ".npy" and args.file.is_file():  # which holds one type
        return
    x = inputs.as_matrix(given)
    largest = abs(inputs.as_matrix(kept)).max(axis=0).compute()
    if not len(suspects := np.flatnonzero(largest >= _EXACT).tolist()):
        return
    ctx, options = mg.Context.of(x), inputs.label_options(args)
    names = x.columns or inputs.names_of(inputs.read_named(ctx, args))
    for j in suspects:
        try:
            cells = ctx.read_keys(args.file, names[j], **options)
        except mg.InvalidDataError:
            if largest[j] <= _LARGEST_INTEGER:
                print(
                    f"mgdense: the column {names[j]!r} holds values above 2**53; if they are "
                    "integers, float64 has rounded them",
                    file=sys.stderr,
                )
            continue
        if (value := _first_rounded(cells[abs(x[:, j]) >= _EXACT], args.thousands)) is not None:
            raise mg.InvalidDataError(
                f"{args.file}: the column {names[j]!r} holds {value}, which float64 would round; "
                f"carry it unchanged with --keep {names[j]!r}, leave it out with --exclude, or "
                "accept that with --dtype float64"
            )


def _first_rounded(cells: mg.Keys, thousands: str | None) -> Any:
    for top in range(0, len(cells), _BATCH_ROWS):
        (column,) = cells[top : top + _BATCH_ROWS].compute().columns
        if pa.types.is_floating(column.type) or pa.types.is_nested(column.type):
            return None
        is_text = pa.types.is_string(column.type)
        texts = pc.utf8_trim_whitespace(column.cast(pa.string()))
        texts = pc.replace_substring(texts, thousands, "") if thousands else texts
        whole = texts.filter(pc.match_substring_regex(texts, r"^[-+]?[0-9]+(\.0*)?$"))
        for text in whole.to_pylist():
            # Some writers pad a float's shortest digits with zeros.
            is_padded = is_text and Decimal(text) == Decimal(repr(float(text)))
            if Decimal(text) != Decimal(float(text)) and not is_padded:
                return text
    return None
