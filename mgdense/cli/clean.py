"""`mgdense clean`: a file's rows that hold only finite values, or gaps that can be filled."""

from __future__ import annotations

import argparse
from typing import Any

import mgdense as mg
from mgdense.cli import digits, imputing, inputs, keeping, outputs
from mgdense.cli.progress import Steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    with outputs.keyed(args, steps := Steps(3 + bool(args.impute))) as (x, keys):
        with steps.step("drop bad rows"):
            sound = inputs.is_finite_row(imputing.without_gaps(x) if args.impute else x)
            sound = sound if keys is None else sound.persist()
            kept = mg.compress(sound, x) if args.impute or args.keep else mg.drop_nonfinite(x)
        counts = {"rows_kept": len(kept), "rows_dropped": len(x) - len(kept)}
        if args.impute:
            with steps.step("fill gaps"):
                kept, counts["values_imputed"] = _filled(args, kept)
        digits.check(args, x, kept)
        return {**outputs.written(keeping.beside(keys, sound, kept), args, steps), **counts}


def _filled(args: argparse.Namespace, x: mg.Array) -> tuple[mg.Array, int]:
    rows = inputs.as_matrix(x)
    if not x.size or not (count := imputing.count_gaps(args, rows)):
        return x, 0
    filled = imputing.imputer(args).fit_transform(rows).astype(x.dtype)
    return (filled.with_columns(x.columns) if x.ndim == 2 else filled[:, 0]), count


describe = outputs.describe_written
