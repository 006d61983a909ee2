"""Finds what `fit` is to predict: a column or a file, of numbers or of text labels."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import inputs

Labels = Any
"""The text that each code in a target stands for, or None if the target holds its own numbers."""

_INTEGER = re.compile(r"-?\d+")
_NO_CLASS_NAME = re.compile(r"[-+]?[$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)? ?[%€]?|#.*[!?]|\?")


def split(ctx: mg.Context, args: argparse.Namespace) -> tuple[mg.Array, mg.Array, Labels]:
    """The features and the target. Column numbers are the file's, whatever is left out."""
    if not _is_file(ctx, path := Path(args.target), args):
        y, labels = _column(ctx, args)
        others = [*(inputs.listed(args.exclude) or ()), args.target]
        return inputs.read_named(ctx, args, exclude=others), y, labels
    x = inputs.read_named(ctx, args)
    try:
        y, labels = _file(ctx, path, args)
    except mg.InvalidDataError as error:
        if error.code != "numbered_header":
            raise
        # A first 0 is a class or pandas's header, and only one of those gives X's number of rows.
        for args.second.header in (False, True):
            y, labels = _file(ctx, path, args)
            if len(y) == len(x):
                break
    if len(y) != len(x):
        raise mg.ShapeError(f"{path} has {len(y):,} rows and {args.file} has {len(x):,}")
    return x, y.with_columns([f"{name} of {path}" for name in matrices.names_of(y)]), labels


def _is_file(ctx: mg.Context, path: Path, args: argparse.Namespace) -> bool:
    """A column comes before a folder, a bare name or a pattern that happens to be there too."""
    if not inputs.is_there(path):
        return False
    if _has_own_options(args) or not _is_column(ctx, args):
        return True
    if path.suffix and path.exists():
        raise argparse.ArgumentTypeError(
            f"--target {args.target} is both a column and a file; give the column's number, or "
            f"./{path} for the file"
        )
    return False


def _is_column(ctx: mg.Context, args: argparse.Namespace) -> bool:
    try:
        return bool(inputs.schema(ctx, args).select([args.target]))
    except mg.InvalidDataError:
        return False


def _has_own_options(args: argparse.Namespace) -> bool:
    return any(value is not None for value in vars(args.second).values())


def _dtype(args: argparse.Namespace) -> str | None:
    """Half precision would save nothing on a target, and would merge classes."""
    own = {"float16": "float32", "bfloat16": "float32", "int64": None}
    return own.get(args.dtype, args.dtype)


def _column(ctx: mg.Context, args: argparse.Namespace) -> tuple[mg.Array, Labels]:
    if _has_own_options(args):
        raise argparse.ArgumentTypeError(
            f"--target-options is for a target file, and there is no file {args.target}"
        )
    try:
        y, labels = _numbers_or_labels(
            args,
            lambda: inputs.read(
                ctx, args.file, args, columns=[args.target], exclude=None, dtype=_dtype(args)
            ),
            partial(inputs.call, ctx.read_labels, args.file, args, column=args.target),
        )
    except mg.InvalidDataError as error:
        if error.code == "no_column" and Path(args.target).suffix:
            raise mg.InvalidDataError(f"{error}; nor is there a file {args.target}") from None
        raise
    return y.with_columns(y.columns or [args.target]), labels


def _file(ctx: mg.Context, path: Path, args: argparse.Namespace) -> tuple[mg.Array, Labels]:
    own = args.second
    columns, exclude = inputs.listed(own.columns), inputs.listed(own.exclude)
    with inputs.options_in("--target-options"):
        return _numbers_or_labels(
            args,
            lambda: inputs.read(ctx, path, own, dtype=own.dtype or _dtype(args)),
            partial(inputs.call, ctx.read_labels, path, own, column=columns, exclude=exclude),
        )


def _numbers_or_labels(
    args: argparse.Namespace,
    read_numbers: Callable[[], mg.Array],
    read_labels: Callable[..., tuple[mg.Array, Labels]],
) -> tuple[mg.Array, Labels]:
    if args.text_labels:
        codes, labels = read_labels(missing="")
        return codes[:, None], labels
    try:
        return matrices.as_matrix(read_numbers()), None
    except mg.InvalidDataError as error:
        if error.code != "not_numeric":
            raise
        fault = error.fault
    if args.model != "logistic":
        raise mg.InvalidDataError(f"{fault}; mend it, or use `fit logistic` if it holds classes")
    codes, labels = read_labels()
    if doubt := _suspicious_label(labels.tolist()):
        raise mg.InvalidDataError(
            f"{fault}, and as a class, {doubt}; mend the target, or give --text-labels if each "
            "text in it names a class"
        )
    return codes[:, None], labels


def _suspicious_label(labels: list[str]) -> str | None:
    """Says why a label may be a mistyped cell or an error mark, which must not become a class."""
    if all(map(_INTEGER.fullmatch, labels)):
        return None
    if any(map(_INTEGER.fullmatch, labels)):
        return "it would mix words with numbers"
    seen: dict[str, str] = {}
    for label in labels:
        if _NO_CLASS_NAME.fullmatch(label):
            return f"{label!r} looks like a mistake"
        twin = seen.setdefault(normalize("NFKC", label).casefold().strip(" ."), label)
        if twin != label:
            return f"{label!a} looks like another spelling of {twin!a}"
    return None
