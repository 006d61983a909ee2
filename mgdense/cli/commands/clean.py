"""`mgdense clean`: a file's rows that hold only finite values, or gaps that can be filled."""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import copying, outputs
from mgdense.cli.models import imputing
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    with copying.opened(args, steps := Steps(3 + bool(args.impute))) as copy:
        x = copy.x
        with steps.step("drop bad rows"):
            is_good = matrices.is_finite_row(imputing.without_gaps(x) if args.impute else x)
            is_good = is_good.persist() if copy.needs_mask else is_good
            kept = (
                mg.compress(is_good, x) if args.impute or copy.needs_mask else mg.drop_nonfinite(x)
            )
        if not args.impute:
            return copy.write(is_good, kept)
        with steps.step("fill gaps"):
            kept, gaps = _filled(args, kept)
        return copy.write(is_good, kept, gaps) | {"values_imputed": sum(gaps.values())}


def _filled(args: argparse.Namespace, x: mg.Array) -> tuple[mg.Array, dict[str, int]]:
    rows = matrices.as_matrix(x)
    if not x.size or not (gaps := imputing.count_gaps(args, rows)):
        return x, {}
    filled = imputing.imputer(args).fit_transform(rows).astype(x.dtype)
    return (filled.with_columns(x.columns) if x.ndim == 2 else filled[:, 0]), gaps


describe = outputs.describe_written
