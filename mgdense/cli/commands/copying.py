"""`mgdense convert`, `clean` and `dedup`: a copy of all of a file's rows, or of some."""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import outputs
from mgdense.cli.files.copying import Copy
from mgdense.cli.report import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.command == "dedup" and args.radius < 0 and args.metric != "inner":
        raise argparse.ArgumentTypeError(
            f"--radius must be 0 or more for the {args.metric} metric, got {args.radius:g}"
        )
    with outputs.opening(args) as ctx:
        if args.command == "convert":
            copy = Copy(ctx, args, Steps(2))
            return copy.write(None, copy.x)
        return _clean(ctx, args) if args.command == "clean" else _dedup(ctx, args)


def _clean(ctx: mg.Context, args: argparse.Namespace) -> dict[str, Any]:
    """Copies the rows that hold only finite values, or gaps that can be filled."""
    copy = Copy(ctx, args, steps := Steps(3 + bool(args.impute)))
    x = copy.x
    with steps.step("drop bad rows"):
        is_good = matrices.is_finite_row(matrices.without_gaps(x) if args.impute else x)
        is_good = is_good.persist() if copy.needs_mask else is_good
        kept = mg.compress(is_good, x) if args.impute or copy.needs_mask else mg.drop_nonfinite(x)
    if not args.impute:
        return copy.write(is_good, kept)
    with steps.step("fill gaps"):
        rows = matrices.as_matrix(kept)
        if gaps := matrices.count_gaps(args, rows) if kept.size else {}:
            imputer = mg.estimators.SimpleImputer(strategy=args.impute)
            filled = imputer.fit_transform(rows).astype(x.dtype)
            kept = filled.with_columns(x.columns) if x.ndim == 2 else filled[:, 0]
    return copy.write(is_good, kept, gaps) | {"values_imputed": sum(gaps.values())}


def _dedup(ctx: mg.Context, args: argparse.Namespace) -> dict[str, Any]:
    copy = Copy(ctx, args, steps := Steps(3), widen=False)
    rows = matrices.as_matrix(copy.x)
    with steps.step("search"), matrices.naming_bad_values({args.file: rows}):
        kept = copy.x[is_first := ~mg.duplicated(rows, args.radius, metric=args.metric)]
    return copy.write(is_first, kept)
