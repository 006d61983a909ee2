"""`--impute`: NaN is a gap to fill, and only an infinite value makes a row bad."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.files import inputs


def without_gaps(x: mg.Array) -> mg.Array:
    """For finding the values that are bad even so."""
    filled: Any = np.where(np.isnan(x), 0, x)
    named: mg.Array = filled.with_columns(x.columns) if x.ndim == 2 else filled
    return named


def count_gaps(args: argparse.Namespace, x: mg.Array, rows: str = "row") -> Counter[str]:
    """By column. It refuses one with nothing to learn from, which the imputer would drop."""
    is_gap: Any = np.isnan(x)
    gaps = is_gap.sum(axis=0).compute()
    if len(empty := np.flatnonzero(gaps == len(x))):
        name = inputs.names_of(x)[empty[0]]
        raise mg.InvalidDataError(
            f"{args.file}: the column {name!r} has a value in no {rows}, and so no {args.impute}; "
            f"leave it out with --exclude {name!r}"
        )
    counts = Counter[str]()
    for name, count in zip(inputs.names_of(x), gaps.tolist(), strict=True):
        counts[name] += count
    return +counts


def imputer(args: argparse.Namespace) -> Any:
    return mg.estimators.SimpleImputer(strategy=args.impute)
