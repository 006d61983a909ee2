"""Opens the files that a command reads."""

from __future__ import annotations

import argparse
import csv
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import mgdense as mg

# The flags that each of the context's readers takes under the same name.
_SHARED = {*signature(mg.Context.read).parameters} - {"columns", "exclude", "dataset", "dtype"}
_ADVICE_TO_KEEP = re.compile(r"(?<=[;,] )[^;,]*\(--keep\), ")
T = TypeVar("T")


def is_there(path: Path) -> bool:
    """Whether a path names a file or a folder, or is a pattern that matches one."""
    text = os.path.expanduser(path)
    return os.path.exists(text) or any(glob.iglob(text, recursive=True))


def check_exist(*paths: Path) -> None:
    """Before a cluster is started. What lies inside a file is for its reader to find."""
    for path in paths:
        if not is_there(path) and not any(map(os.path.isfile, path.parents)):
            path.stat()


def read(ctx: mg.Context, path: Path, args: argparse.Namespace, **changes: Any) -> mg.Array:
    options: dict[str, Any] = {"dataset": args.dataset, "dtype": args.dtype}
    options |= {"decode": False} if args.no_decode else {}
    options |= {name: listed(getattr(args, name)) for name in ("columns", "exclude")}
    options |= changes
    try:
        x = call(ctx.read, path, args, **options)
    except mg.InvalidDataError as error:
        if "keep" not in args:  # the library advises it, whichever command is reading
            error.args = (_ADVICE_TO_KEEP.sub("", str(error)),)
        raise
    if not x.ndim:
        raise mg.ShapeError(f"{path} holds a single number, not a matrix or a vector")
    if x.shape[1:] == (0,) and options["exclude"] and options["columns"] != []:
        fewer = "keep or exclude" if getattr(args, "keep", None) else "exclude"
        raise mg.ShapeError(f"no column of {path} is left; {fewer} fewer")
    return x


def call(reader: Callable[..., T], path: Path, args: argparse.Namespace, **options: Any) -> T:
    """One of the context's readers, with the options that apply to text as well as to numbers."""
    given = {name: x for name, x in vars(args).items() if name in _SHARED and x is not None}
    try:
        return reader(path, **given | options)
    except mg.InvalidDataError as error:
        if not (str(error).endswith("(--empty-rows)") and _counts_bad_rows(args)):
            raise
    args.empty_rows = "nan"
    return call(reader, path, args, **options)


def _counts_bad_rows(args: argparse.Namespace) -> bool:
    """Such a command need not ask what an empty row is, since it takes no value from one."""
    counts = getattr(args, "command", None) in ("summarize", "clean", "predict")
    return (counts or getattr(args, "drop_nonfinite", False)) and not getattr(args, "impute", None)


def read_named(ctx: mg.Context, args: argparse.Namespace, **changes: Any) -> mg.Array:
    """The first input as a matrix, whose columns have their names or their numbers in the file."""
    if (x := as_matrix(read(ctx, args.file, args, **changes))).columns:
        return x
    unwanted = changes.get("exclude") or listed(args.exclude) or ()
    if not all(
        name.removeprefix("-").isdecimal() for name in (*unwanted, *(listed(args.columns) or ()))
    ):
        return x.with_columns(names_of(x))  # the values of one list, in a file that has names
    left_out = {*map(int, unwanted)}
    if not args.columns:
        width = _width(ctx, args, x.shape[1], left_out)
        return x.with_columns([str(n) for n in range(width) if not {n, n - width} & left_out])
    numbers = [number for number in listed(args.columns) or () if int(number) not in left_out]
    if len(numbers) != x.shape[1]:
        raise mg.ShapeError(
            "one column is both listed and left out, once counted from the end; "
            "take it out of --columns"
        )
    return x.with_columns(numbers)


def _width(ctx: mg.Context, args: argparse.Namespace, kept: int, left_out: set[int]) -> int:
    """The file's columns. A positive and a negative number may have left out the same one."""
    *wider, least = (
        width
        for width in range(kept + len(left_out), kept - 1, -1)
        if kept + len({number % max(width, 1) for number in left_out}) == width
    )
    for width in wider:
        with suppress(mg.InvalidDataError):
            read(ctx, args.file, args, columns=[], exclude=[width - 1])
            return width
    return least


def has_names(ctx: mg.Context, args: argparse.Namespace) -> bool:
    """Whether the first input names its columns. It reads no value."""
    return read(ctx, args.file, args, columns=[], exclude=None).columns is not None


def has_columns(ctx: mg.Context, args: argparse.Namespace, names: list[str]) -> bool:
    """Whether the first input has them all, of whatever type. It reads no value."""
    try:
        read(ctx, args.file, args, columns=[], exclude=names)
    except (mg.InvalidDataError, mg.ShapeError):
        return False
    return True


def by_name(x: mg.Array, names: Sequence[str], path: Path, reason: str) -> mg.Array:
    """Those columns, in that order. `reason` ends the error for one that `path` does not give."""
    own = set(x.columns or ())
    if missing := [name for name in names if name not in own]:
        raise mg.InvalidDataError(f"{path} gives no column {missing[0]!r}, which {reason}")
    return x if x.columns == tuple(names) else x[list(names)]


def read_second(
    ctx: mg.Context, path: Path, args: argparse.Namespace, dtype: str | None
) -> mg.Array:
    """In `dtype`, unless its own options name one."""
    return read(ctx, path, args.second, dtype=args.second.dtype or dtype)


@contextmanager
def options_in(flag: str) -> Iterator[None]:
    """For errors about a second input, whose advice names the first one's options."""
    try:
        yield
    except mg.InvalidDataError as error:
        raise mg.InvalidDataError(f"{error}. For this file, options go in {flag}='...'") from None


@contextmanager
def naming_bad_values(files: dict[Path, mg.Array]) -> Iterator[None]:
    """For work whose own error knows no file, and advises a function."""
    try:
        yield
    except mg.InvalidDataError:
        for path, x in files.items():
            if (report := mg.validate(x)).first:
                raise mg.InvalidDataError(
                    f"{path}: {bad_values(report, x)}; `mgdense clean` drops such rows"
                ) from None
        raise


def check_unrounded(x: mg.Array, path: Path) -> None:
    """Before work that is done in float64. It takes a pass, over int64 only."""
    if x.dtype != np.int64 or not x.size:
        return
    reals = (x := as_matrix(x)).astype(np.float64)
    rounded = (reals >= 2.0**63) | (reals.astype(np.int64) != x)
    if len(columns := np.flatnonzero(rounded.any(axis=0).compute())):
        value = int(x[int(rounded[:, (j := int(columns[0]))].argmax()), j])
        raise mg.InvalidDataError(
            f"{path}: the column {names_of(x)[j]!r} holds {value}, which float64 would round; "
            "accept rounding with --dtype float64, or leave the column out with --exclude"
        )


def bad_values(report: mg.ValidityReport, x: mg.Array) -> str:
    assert report.first
    return (
        f"{report.nan:,} NaN and {report.posinf + report.neginf:,} infinite values, the first at "
        f"row {report.first[0]}, column {names_of(x)[report.first[1]]}"
    )


def listed(given: list[str] | None) -> list[str] | None:
    """Names split at commas, except between double quotes."""
    return given and [name for row in csv.reader(given, skipinitialspace=True) for name in row]


def as_matrix(x: mg.Array) -> mg.Array:
    return x if x.ndim == 2 else x[:, None]


def is_finite_row(x: mg.Array) -> mg.Array:
    finite: Any = np.isfinite(as_matrix(x))
    rows: mg.Array = finite.all(axis=1)
    return rows


def names_of(x: mg.Array) -> list[str]:
    return list(x.columns or map(str, range(x.shape[1])))


def facts_of(x: mg.Array) -> dict[str, Any]:
    return {"shape": x.shape, "dtype": str(x.dtype), "columns": names_of(x)}
