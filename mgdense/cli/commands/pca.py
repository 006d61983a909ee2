"""`mgdense pca`: the principal components of a file."""

from __future__ import annotations

import argparse
import time
from itertools import accumulate, count
from typing import Any

import mgdense as mg
from mgdense.cli.files import inputs
from mgdense.cli.models import fitting, plots
from mgdense.cli.report import Steps, listing, table
from mgdense.estimators import PCA

_LEARNED = "components explained_variance mean explained_variance_ratio singular_values"


def run(args: argparse.Namespace) -> dict[str, Any]:
    with fitting.open_after_checks(args) as ctx:
        start, given = time.perf_counter(), inputs.read_named(ctx, args)
        if args.k > min(given.shape):
            raise mg.ShapeError(
                f"-k can be at most {min(given.shape)} for shape {given.shape}, got {args.k}"
            )
        with (steps := Steps(2)).step("read"):
            (x,) = fitting.finite_rows(args, given)
        with steps.step("factor"), fitting.printing_warnings() as warned:
            model = fitting.fitted(args, pca := PCA(args.k, tol=args.tol), x)
        fitting.has_converged(warned, args)
        result = {
            **fitting.common_result(args, x, len(given) - len(x)),
            **{name: getattr(pca, f"{name}_").tolist() for name in _LEARNED.split()},
            "seconds": time.perf_counter() - start,
        }
    fitting.save(args, model, pca, result)
    if args.plot:
        plots.explained_variance(args.plot, result["explained_variance_ratio"])
    return result


def describe(result: dict[str, Any]) -> str:
    shares = result["explained_variance_ratio"]
    percentages = ([f"{share:.2%}" for share in column] for column in (shares, accumulate(shares)))
    rows = list(zip(count(1), result["explained_variance"], *percentages))
    heads = ("Component", "Variance", "Share", "Together")
    return f"{table(fitting.common_facts(result))}\n\n{listing(heads, rows)}"
