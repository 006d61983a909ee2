"""`mgdense fit`: a regression from a file."""

from __future__ import annotations

import argparse
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import mgdense as mg
from mgdense.cli import inputs, models, plots
from mgdense.cli.place import open_context, place_of
from mgdense.cli.progress import Steps
from mgdense.cli.report import listing, table
from mgdense.estimators import LinearRegression, LogisticRegression, Ridge

_MODELS: dict[str, tuple[Any, dict[str, Any]]] = {
    "logistic": (LogisticRegression, {"max_iter": 1000, "verbose": 1}),
    "linear": (LinearRegression, {}),
    "ridge": (Ridge, {}),
}
_OWNERS = {"alpha": "ridge"} | dict.fromkeys(
    ("C", "l1_ratio", "class_weight", "tol", "max_iter"), "logistic"
)


def run(args: argparse.Namespace) -> dict[str, Any]:
    estimator = _estimator(args)
    inputs.check_exist(args.file)
    models.check_outputs(args, ("coef", "intercept"))
    with open_context(args) as ctx:
        start = time.perf_counter()
        with Steps(1).step("read"):
            features, target = _split(ctx, args)
            x, y = models.finite_rows(args, features, target)
            y = y[:, 0] if y.shape[1] == 1 else y
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", ConvergenceWarning)
            model = models.fitted(args, estimator, x, y)
        for warning in warned:
            print(
                "mgdense:", str(warning.message).replace("max_iter", "--max-iter"), file=sys.stderr
            )
        result = {
            "model": args.model,
            "shape": x.shape,
            "rows_dropped": len(features) - len(x),
            "standardized": args.standardize,
            "ran_on": place_of(ctx),
            "columns": features.columns,
            "coef": estimator.coef_.tolist(),
            "intercept": (estimator.intercept_ + 0.0).tolist(),
            "score": model.score(x, y),
            "seconds": time.perf_counter() - start,
        }
    if args.model == "logistic":
        result |= {
            "classes": estimator.classes_.tolist(),
            "n_iter": int(estimator.n_iter_[0]),
            "converged": not any(w.category is ConvergenceWarning for w in warned),
            "objective": estimator.loss_curve_.tolist(),
        }
    models.save(args, model, result, {"coef": estimator.coef_, "intercept": estimator.intercept_})
    if args.plot and args.model == "logistic":
        plots.convergence(args.plot, result["objective"])
    elif args.plot:
        plots.coefficients(args.plot, result["columns"], result["coef"])
    return result


def _estimator(args: argparse.Namespace) -> Any:
    kind, defaults = _MODELS[args.model]
    given = {name: value for name in _OWNERS if (value := getattr(args, name)) is not None}
    for name in given:
        if _OWNERS[name] != args.model:
            raise argparse.ArgumentTypeError(
                f"--{name.replace('_', '-')} is for `fit {_OWNERS[name]}`, not `fit {args.model}`"
            )
    return kind(fit_intercept=not args.no_intercept, **defaults | given)


def _split(ctx: mg.Context, args: argparse.Namespace) -> tuple[mg.Array, mg.Array]:
    """The features and the target. Column numbers are the file's, whatever is left out."""
    if not ((path := Path(args.target)).suffix and path.exists()):
        y = _target_column(ctx, args)
        others = [*(inputs.listed(args.exclude) or ()), args.target]
        return inputs.read_labelled(ctx, args, exclude=others), y
    x = inputs.read_labelled(ctx, args)
    y = inputs.as_matrix(inputs.read_second(ctx, path, args, "--target-options"))
    if len(y) != len(x):
        raise mg.ShapeError(f"{path} has {len(y):,} rows and {args.file} has {len(x):,}")
    return x, y.with_columns([f"{name} of {path}" for name in inputs.names_of(y)])


def _target_column(ctx: mg.Context, args: argparse.Namespace) -> mg.Array:
    if any(value is not None for value in vars(args.second).values()):
        raise argparse.ArgumentTypeError(
            f"--target-options is for a target file, and there is no file {args.target}"
        )
    try:
        y = inputs.read(ctx, args.file, args, columns=[args.target], exclude=None)
    except mg.InvalidDataError as error:
        reason, is_text, _ = str(error).partition("leave it out with exclude=[")
        if is_text:
            reason += "code the target's labels as numbers, such as 0 and 1"
        elif f"no column {args.target!r}" in reason and Path(args.target).suffix:
            reason += f"; nor is there a file {args.target}"
        raise mg.InvalidDataError(reason) from None
    return y.with_columns(y.columns or [args.target])


def describe(result: dict[str, Any]) -> str:
    facts, heads = models.common_facts(result), ["Coefficient"]
    coef = np.atleast_2d(result["coef"])
    if result["model"] == "logistic":
        state = "converged" if result["converged"] else "NOT converged"
        facts += [("Steps", f"{result['n_iter']}, {state}"), ("Accuracy", result["score"])]
        heads = [f"Class {label:.17g}" for label in result["classes"][-len(coef) :]]
    else:
        facts.append(("R squared", result["score"]))
        heads = heads if len(coef) == 1 else [f"Target {j}" for j in range(len(coef))]
    rows = [("Intercept", *np.atleast_1d(result["intercept"]).tolist())]
    rows += zip(result["columns"], *coef.tolist(), strict=True)
    return f"{table(facts)}\n\n{listing(('Column', *heads), rows)}"
