"""Checks and descriptions of the matrices that the commands have read."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import mgdense as mg


def by_name(x: mg.Array, names: Sequence[str], path: Path, reason: str) -> mg.Array:
    """Selects those columns in order. `reason` ends the error for one that `path` does not give."""
    own = set(x.columns or ())
    if missing := [name for name in names if name not in own]:
        raise mg.InvalidDataError(f"{path} gives no column {missing[0]!r}, which {reason}")
    return x if x.columns == tuple(names) else x[list(names)]


@contextmanager
def naming_bad_values(files: dict[Path, mg.Array]) -> Iterator[None]:
    """Replaces the library's error for NaN or inf with one that names the file and the cell."""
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
    """Refuses int64 values that work in float64 would round, which takes a pass over them."""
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


def as_matrix(x: mg.Array) -> mg.Array:
    return x if x.ndim == 2 else x[:, None]


def is_finite_row(x: mg.Array) -> mg.Array:
    finite: Any = np.isfinite(as_matrix(x))
    rows: mg.Array = finite.all(axis=1)
    return rows


def names_of(x: mg.Array) -> list[str]:
    return list(x.columns or map(str, range(x.shape[1])))


def facts_of(x: mg.Array, report: mg.ValidityReport) -> dict[str, Any]:
    facts = {"shape": x.shape, "dtype": str(x.dtype), "columns": names_of(x)}
    counts = {"nan": report.nan, "posinf": report.posinf, "neginf": report.neginf}
    return {**facts, **counts, "first_bad": report.first}


def without_gaps(x: mg.Array) -> mg.Array:
    """Puts 0 for NaN. With `--impute` that is a gap to fill, and only inf makes a row bad."""
    filled: Any = np.where(np.isnan(x), 0, x)
    named: mg.Array = filled.with_columns(x.columns)
    return named


def count_gaps(args: argparse.Namespace, x: mg.Array, rows: str = "row") -> Counter[str]:
    """Counts each column's NaN. It refuses a column of only NaN, which the imputer would drop."""
    is_gap: Any = np.isnan(x)
    gaps = is_gap.sum(axis=0).compute()
    if len(empty := np.flatnonzero(gaps == len(x))):
        name = names_of(x)[empty[0]]
        raise mg.InvalidDataError(
            f"{args.file}: the column {name!r} has a value in no {rows}, and so no {args.impute}; "
            f"leave it out with --exclude {name!r}"
        )
    counts = Counter[str]()
    for name, count in zip(names_of(x), gaps.tolist(), strict=True):
        counts[name] += count
    return +counts
