"""Opens the files that a command reads."""

from __future__ import annotations

import argparse
import csv
import glob
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

import mgdense as mg
from mgdense.cli.cluster import describe_workers
from mgdense.cli.matrices import as_matrix, names_of

_OPENING = {*signature(mg.Context.read).parameters} - {"columns", "exclude", "dtype"}
"""The flags that all of the context's readers take under the same name."""
T = TypeVar("T")


def is_there(path: Path) -> bool:
    """Whether a path names a file or a folder, or is a pattern that matches one."""
    text = os.path.expanduser(path)
    return os.path.exists(text) or any(glob.iglob(text, recursive=True))


def check_exist(args: argparse.Namespace) -> None:
    """Fails before a cluster is started. A path that leads into a file is left to its reader."""
    for path in filter(None, map(vars(args).get, ("queries", "file", "a", "b"))):
        if not is_there(path) and not any(map(os.path.isfile, path.parents)):
            path.stat()


def read(ctx: mg.Context, path: Path, args: argparse.Namespace, **changes: Any) -> mg.Array:
    """Reads a matrix or a vector, without the columns of `--exclude` and `--keep`."""
    options = {"columns": listed(args.columns), "exclude": unwanted(args), "dtype": args.dtype}
    x = call(ctx.read, path, args, **options | changes)
    if not x.ndim:
        raise mg.ShapeError(f"{path} holds a single number, not a matrix or a vector")
    if x.shape[1:] == (0,) and (options | changes)["exclude"]:
        fewer = "keep or exclude" if getattr(args, "keep", None) else "exclude"
        raise mg.ShapeError(f"no column of {path} is left; {fewer} fewer")
    return x


def read_named(ctx: mg.Context, args: argparse.Namespace, **changes: Any) -> mg.Array:
    """The first input as a matrix, whose columns have their names or their numbers in the file."""
    if (x := as_matrix(read(ctx, args.file, args, **changes))).columns:
        return x
    columns, exclude = listed(args.columns), changes.get("exclude", unwanted(args))
    if (columns or exclude) and not (found := schema(ctx, args)).is_named:
        kept = found.select(exclude=exclude)
        numbers = [n for n in columns if found.select([n])[0] in kept] if columns else kept
        if len(numbers) == x.shape[1]:  # which a column of lists prevents
            return x.with_columns([*map(str, numbers)])
    return x.with_columns(names_of(x))


def read_keys(ctx: mg.Context, path: Path, args: argparse.Namespace) -> mg.Keys | None:
    """The columns of `--keep`, which go to the output as they are."""
    names = [*dict.fromkeys(listed(args.keep) or ())]
    return call(ctx.read_keys, path, args, columns=names) if args.keep else None


def schema(ctx: mg.Context, args: argparse.Namespace) -> mg.Schema:
    return call(ctx.schema, args.file, args, dtype=args.dtype)


def call(reader: Callable[..., T], path: Path, args: argparse.Namespace, **options: Any) -> T:
    """Calls one of the context's readers, with the flags that say how to open the file."""
    given = {name: x for name, x in vars(args).items() if name in _OPENING and x is not None}
    try:
        return reader(path, **given | options)
    except mg.InvalidDataError as error:
        if not (any("empty_rows" in x.options for x in error.remedies) and _counts_bad_rows(args)):
            raise
    args.empty_rows = "nan"
    return call(reader, path, args, **options)


def _counts_bad_rows(args: argparse.Namespace) -> bool:
    """Such a command need not ask what an empty row is, since it takes no value from one."""
    counts = getattr(args, "command", None) in ("summarize", "clean", "predict")
    return (counts or getattr(args, "drop_nonfinite", False)) and not getattr(args, "impute", None)


@contextmanager
def options_in(flag: str) -> Iterator[None]:
    """Adds to errors about a second input, whose remedies would seem to be for the first."""
    try:
        yield
    except mg.InvalidDataError as error:
        error.add_note(f"For this file, options go in {flag}='...'")
        raise


def listed(given: list[str] | None) -> list[str] | None:
    """Names split at commas, except between double quotes."""
    return given and [name for row in csv.reader(given, skipinitialspace=True) for name in row]


def unwanted(args: argparse.Namespace) -> list[str] | None:
    """The columns that stay out of the matrix."""
    return listed([*(args.exclude or ()), *(getattr(args, "keep", None) or ())]) or None


@contextmanager
def counting_skipped_rows(args: argparse.Namespace) -> Iterator[None]:
    """Collects what `read` logs of totals and empty rows, by path, as a file may be read twice."""

    def note(record: logging.LogRecord) -> bool:
        args.skipped_rows.update([record.args])
        return False

    args.skipped_rows, level = {}, (logger := logging.getLogger("mgdense.read")).level
    logger.setLevel(logging.INFO)
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)


def run_facts(ctx: mg.Context, args: argparse.Namespace) -> dict[str, Any]:
    return {"ran_on": describe_workers(ctx), "rows_left_out": sum(args.skipped_rows.values())}
