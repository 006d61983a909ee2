"""What `fit`, `pca` and `kmeans` share: clean rows going in, and a saved model coming out."""

from __future__ import annotations

import argparse
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.cluster import open_context
from mgdense.cli.files import inputs, outputs
from mgdense.cli.models import plots
from mgdense.cli.report import run_facts
from mgdense.estimators import SimpleImputer, StandardScaler

_SAVED = {
    "fit": {"coef.npy": "coef_", "intercept.npy": "intercept_"},
    "pca": {f"{name}.npy": f"{name}_" for name in ("components", "explained_variance", "mean")},
    "kmeans": {"centers.npy": "cluster_centers_"},
}
"""The attribute of the estimator that each command saves in each file."""


def open_after_checks(args: argparse.Namespace) -> mg.Context:
    saved = ("model.pkl", f"{args.command}.json", *_SAVED[args.command])
    outputs.check_folder(args.out, saved, args.overwrite)
    plots.check(args.plot, args.overwrite, args.out)
    return open_context(args)


def finite_rows(args: argparse.Namespace, *given: mg.Array) -> list[mg.Array]:
    """Loads the matrices if they fit, and drops their bad rows if that is allowed."""
    copies = 1 + args.drop_nonfinite + bool(args.test_size)
    fits = mg.Context.of(given[0]).can_hold(copies * sum(matrix.nbytes for matrix in given))
    arrays = [matrix.persist() if fits else matrix for matrix in given]
    checked = [matrices.without_gaps(arrays[0]), *arrays[1:]] if args.impute else arrays
    for array in checked:
        if (report := mg.validate(array)).ok:
            continue
        if not args.drop_nonfinite:
            raise mg.InvalidDataError(
                f"{matrices.bad_values(report, array)}; --drop-nonfinite skips such rows"
            )
        if args.impute:
            features, target = map(matrices.is_finite_row, checked)
            kept = mg.compress(features & target, *arrays)
        else:
            kept = mg.drop_nonfinite(*arrays)
        arrays = list(kept) if isinstance(kept, tuple) else [kept]
        if not len(arrays[0]):
            raise mg.InvalidDataError(
                "every row has a NaN or an infinite value; --exclude an empty column"
            )
        break
    return arrays


@contextmanager
def printing_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Prints each warning as one line, with no source code."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ConvergenceWarning)
        yield warned
    for warning in warned:
        print("mgdense:", str(warning.message).replace("max_iter", "--max-iter"), file=sys.stderr)


def has_converged(warned: list[warnings.WarningMessage], args: argparse.Namespace) -> bool:
    """A fit may stop short only at a number of steps that the user chose."""
    converged = not any(issubclass(w.category, ConvergenceWarning) for w in warned)
    if not converged and getattr(args, "max_iter", None) is None:
        steps = ", or give --max-iter, which saves the fit as it is after that many steps"
        raise RuntimeError(
            "the fit has not converged, so nothing is saved; try --standardize or a larger --tol"
            + steps * (getattr(args, "model", None) == "logistic")
        )
    return converged


def fitted(args: argparse.Namespace, estimator: Any, x: mg.Array, y: mg.Array | None = None) -> Any:
    before = [SimpleImputer(strategy=args.impute)] if args.impute else []
    before += [StandardScaler()] * args.standardize
    model = make_pipeline(*before, estimator) if before else estimator
    # Numbers that stand in for names would make the saved model ask for a DataFrame.
    named = not all(name.lstrip("-").isdecimal() for name in matrices.names_of(x))
    try:
        return model.fit(x if named else x.with_columns(None), y)
    except mg.InvalidDataError:
        # An estimator refuses to round integers, but cannot name the file and the column.
        matrices.check_unrounded(x, args.file)
        raise


def class_name(label: str | float) -> str:
    return label if isinstance(label, str) else str(label).removesuffix(".0")


def save(args: argparse.Namespace, model: Any, estimator: Any, result: dict[str, Any]) -> None:
    if args.out:
        result["out"] = str(args.out)
        arrays = {file: getattr(estimator, name) for file, name in _SAVED[args.command].items()}
        files = {"model.pkl": pickle.dumps(model), **arrays, f"{args.command}.json": result}
        outputs.save(args.out, files)


def common_result(args: argparse.Namespace, x: mg.Array, dropped: int) -> dict[str, Any]:
    return {
        "shape": x.shape,
        "rows_dropped": dropped,
        "standardized": args.standardize,
        "columns": matrices.names_of(x),
        **inputs.run_facts(mg.Context.of(x), args),
    }


def common_facts(result: dict[str, Any]) -> list[tuple[str, object]]:
    rows, cols = result["shape"]
    dropped = f", without {result['rows_dropped']:,} bad rows" * bool(result["rows_dropped"])
    return [
        ("Matrix", f"{rows:,} x {cols:,}{dropped}{', standardized' * result['standardized']}"),
        *run_facts(result),
        *([("Saved in", result["out"])] if "out" in result else []),
    ]
