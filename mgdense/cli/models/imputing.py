"""`--impute`: NaN is a gap to fill, and only an infinite value makes a row bad."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices


def without_gaps(x: mg.Array) -> mg.Array:
    """Puts 0 for NaN, so that a check finds only the infinite values."""
    filled: Any = np.where(np.isnan(x), 0, x)
    named: mg.Array = filled.with_columns(x.columns) if x.ndim == 2 else filled
    return named


def count_gaps(args: argparse.Namespace, x: mg.Array, rows: str = "row") -> Counter[str]:
    """Counts each column's NaN. It refuses a column of only NaN, which the imputer would drop."""
    is_gap: Any = np.isnan(x)
    gaps = is_gap.sum(axis=0).compute()
    if len(empty := np.flatnonzero(gaps == len(x))):
        name = matrices.names_of(x)[empty[0]]
        raise mg.InvalidDataError(
            f"{args.file}: the column {name!r} has a value in no {rows}, and so no {args.impute}; "
            f"leave it out with --exclude {name!r}"
        )
    counts = Counter[str]()
    for name, count in zip(matrices.names_of(x), gaps.tolist(), strict=True):
        counts[name] += count
    return +counts


def imputer(args: argparse.Namespace) -> Any:
    return mg.estimators.SimpleImputer(strategy=args.impute)
