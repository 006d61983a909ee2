"""`mgdense fit`: a regression from a file."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import mgdense as mg
from mgdense.cli import inputs, models, plots
from mgdense.cli.place import open_context, place_of
from mgdense.cli.progress import Steps
from mgdense.cli.report import listing, table
from mgdense.cli.target import split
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
            features, target, labels = split(ctx, args)
            x, y = models.finite_rows(args, features, target)
            y = y[:, 0] if y.shape[1] == 1 else y
        if labels is not None and (least := int(y.min())) == int(y.max()):
            raise mg.InvalidDataError(
                f"the target has only one class, {str(labels[least])!r}; a fit needs at least 2"
            )
        with models.telling_warnings() as warned:
            model = models.fitted(args, estimator, x, y)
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
    if labels is not None:
        estimator.classes_ = labels[estimator.classes_.astype(int)]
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
    if args.text_labels and args.model != "logistic":
        raise argparse.ArgumentTypeError(
            f"--text-labels is for `fit logistic`, not `fit {args.model}`"
        )
    kind, defaults = _MODELS[args.model]
    given = {name: value for name in _OWNERS if (value := getattr(args, name)) is not None}
    for name in given:
        if _OWNERS[name] != args.model:
            raise argparse.ArgumentTypeError(
                f"--{name.replace('_', '-')} is for `fit {_OWNERS[name]}`, not `fit {args.model}`"
            )
    return kind(fit_intercept=not args.no_intercept, **defaults | given)


def describe(result: dict[str, Any]) -> str:
    facts, heads = models.common_facts(result), ["Coefficient"]
    coef = np.atleast_2d(result["coef"])
    if result["model"] == "logistic":
        state = "converged" if result["converged"] else "NOT converged"
        facts += [("Steps", f"{result['n_iter']}, {state}"), ("Accuracy", result["score"])]
        shown = (x if isinstance(x, str) else f"{x:.17g}" for x in result["classes"][-len(coef) :])
        heads = [f"Class {label}" for label in shown]
    else:
        facts.append(("R squared", result["score"]))
        heads = heads if len(coef) == 1 else [f"Target {j}" for j in range(len(coef))]
    rows = [("Intercept", *np.atleast_1d(result["intercept"]).tolist())]
    rows += zip(result["columns"], *coef.tolist(), strict=True)
    return f"{table(facts)}\n\n{listing(('Column', *heads), rows)}"
