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
    picked = {name: listed(getattr(args, name)) for name in ("columns", "exclude")}
    return _matrix_or_vector(ctx, path, options | picked | changes)


def read_beside(ctx: mg.Context, path: Path, args: argparse.Namespace, first: Path) -> mg.Array:
    """A second input. A text file shares the options of the first, if that is text too."""
    both = all(file.suffix.lower() in (".csv", ".tsv", ".txt") for file in (path, first))
    options = {name: getattr(args, name) for name in ("dtype", *_TEXT_OPTIONS * both)}
    return _matrix_or_vector(ctx, path, options)


def listed(given: list[str] | None) -> list[str] | None:
    """Names split at commas, except between double quotes."""
    return given and [name for row in csv.reader(given, skipinitialspace=True) for name in row]


def _matrix_or_vector(ctx: mg.Context, path: Path, options: dict[str, Any]) -> mg.Array:
    x = ctx.read(path, **options)
    if not x.ndim:
        raise mg.ShapeError(f"{path} holds a single number, not a matrix or a vector")
    return x


def as_matrix(x: mg.Array) -> mg.Array:
    return x if x.ndim == 2 else x[:, None]


def names_of(x: mg.Array) -> list[str]:
    return list(x.columns or map(str, range(x.shape[1])))


def facts_of(x: mg.Array) -> dict[str, Any]:
    return {"shape": x.shape, "dtype": str(x.dtype), "columns": names_of(x)}
