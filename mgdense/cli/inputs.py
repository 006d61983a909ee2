"""Opens the files that a command reads."""

from __future__ import annotations

import argparse
import csv
from pathlib import Path
from typing import Any

import mgdense as mg

_TEXT_OPTIONS = ("delimiter", "decimal", "header", "skip_rows", "encoding", "empty_rows")


def check_exist(*paths: Path) -> None:
    """Before a cluster is started."""
    for path in paths:
        path.stat()


def read(ctx: mg.Context, path: Path, args: argparse.Namespace, **changes: Any) -> mg.Array:
    options = {name: getattr(args, name) for name in (*_TEXT_OPTIONS, "dataset", "dtype")}
    options |= {name: listed(getattr(args, name)) for name in ("columns", "exclude")}
    if not (x := ctx.read(path, **options | changes)).ndim:
        raise mg.ShapeError(f"{path} holds a single number, not a matrix or a vector")
    return x


def read_labelled(ctx: mg.Context, args: argparse.Namespace, **changes: Any) -> mg.Array:
    """The first input as a matrix, whose columns have their names or their numbers in the file."""
    if (x := as_matrix(read(ctx, args.file, args, **changes))).columns:
        return x
    left_out = set(changes.get("exclude") or listed(args.exclude) or ())
    numbers = listed(args.columns) or map(str, range(width := x.shape[1] + len(left_out)))
    if not args.columns:
        left_out = {str(int(number) % width) for number in left_out}
    return x.with_columns([number for number in numbers if number not in left_out][: x.shape[1]])


def read_second(ctx: mg.Context, path: Path, args: argparse.Namespace, flag: str) -> mg.Array:
    try:
        return read(ctx, path, args.second, dtype=args.second.dtype or args.dtype)
    except mg.InvalidDataError as error:
        raise mg.InvalidDataError(f"{error}. For this file, options go in {flag}='...'") from None


def listed(given: list[str] | None) -> list[str] | None:
    """Names split at commas, except between double quotes."""
    return given and [name for row in csv.reader(given, skipinitialspace=True) for name in row]


def as_matrix(x: mg.Array) -> mg.Array:
    return x if x.ndim == 2 else x[:, None]


def names_of(x: mg.Array) -> list[str]:
    return list(x.columns or map(str, range(x.shape[1])))


def facts_of(x: mg.Array) -> dict[str, Any]:
    return {"shape": x.shape, "dtype": str(x.dtype), "columns": names_of(x)}
