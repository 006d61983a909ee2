"""`mgdense fit`: a regression from a file."""

from __future__ import annotations

import argparse
import math
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.models import fitting, plots
from mgdense.cli.models.target import split
from mgdense.cli.report import Steps, listing, table
from mgdense.estimators import LinearRegression, LogisticRegression, Ridge

Rows = tuple[mg.Array, mg.Array]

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
    with fitting.open_after_checks(args) as ctx:
        start = time.perf_counter()
        with Steps(1).step("read"):
            features, target, labels = split(ctx, args)
            x, y = fitting.finite_rows(args, features, target)
            if args.model != "logistic":
                matrices.check_unrounded(y, Path(args.target))
            y = y[:, 0] if y.shape[1] == 1 else y
        dropped, test, extra = len(features) - len(x), None, dict[str, Any]()
        if args.test_size:
            (x, y), test = _hold_out(args, x, y)
        if args.impute:
            gaps = matrices.count_gaps(args, x, "row that is fitted")
            extra |= {"imputed": args.impute, "values_imputed": gaps.total()}
        if labels is not None and (least := int(y.min())) == int(y.max()):
            raise mg.InvalidDataError(
                f"the target has only one class, {str(labels[least])!r}; a fit needs at least 2"
            )
        with fitting.printing_warnings() as warned:
            model = fitting.fitted(args, estimator, x, y)
            extra |= _test_scores(args, model, *test) if test else {}
        converged = fitting.has_converged(warned, args)
        result = {
            "model": args.model,
            **fitting.common_result(args, x, dropped),
            "coef": estimator.coef_.tolist(),
            "intercept": (estimator.intercept_ + 0.0).tolist(),
            "score": model.score(x, y),
            **extra,
            "seconds": time.perf_counter() - start,
        }
    if labels is not None:
        estimator.classes_ = labels[estimator.classes_.astype(int)]
    if args.model == "logistic":
        result |= {
            "classes": estimator.classes_.tolist(),
            "n_iter": int(estimator.n_iter_[0]),
            "converged": converged,
            "objective": estimator.loss_curve_.tolist(),
        }
    fitting.save(args, model, estimator, result)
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
    if args.seed is not None and not args.test_size:
        raise argparse.ArgumentTypeError("--seed picks the rows of --test-size; give that too")
    kind, defaults = _MODELS[args.model]
    given = {name: value for name in _OWNERS if (value := getattr(args, name)) is not None}
    for name in given:
        if _OWNERS[name] != args.model:
            raise argparse.ArgumentTypeError(
                f"--{name.replace('_', '-')} is for `fit {_OWNERS[name]}`, not `fit {args.model}`"
            )
    return kind(fit_intercept=not args.no_intercept, **defaults | given)


def _hold_out(args: argparse.Namespace, x: mg.Array, y: mg.Array) -> tuple[Rows, Rows]:
    """The rows to fit and to test. Masks pick them, so that a large file is not shuffled."""
    count = math.ceil(Decimal(repr(args.test_size)) * len(x))  # in floats, 0.07 * 100 is over 7
    if count >= len(x):
        raise mg.ShapeError(
            f"--test-size {args.test_size:g} leaves none of the {len(x):,} rows to fit; lower it"
        )
    parts = x.parts if x.partition == "rows" else None
    is_held = mg.Context.of(x).permutation(len(x), seed=args.seed or 0, parts=parts) < count
    return mg.compress(~is_held, x, y), mg.compress(is_held, x, y)


def _test_scores(args: argparse.Namespace, model: Any, x: mg.Array, y: mg.Array) -> dict[str, Any]:
    matrices.check_unrounded(x, args.file)
    x = x.with_columns(None)
    found = {"test_rows": len(x), "seed": args.seed or 0, "test_score": model.score(x, y)}
    if len(classes := np.asarray(getattr(model, "classes_", ()))) == 2:
        found["test_auc"] = auc(model.decision_function(x), y == classes[1].item())
    return found


def auc(scores: mg.Array, is_positive: mg.Array) -> float:
    """The chance that a positive row scores above a negative one, with a tie counted as half."""
    scores = scores.persist()
    positive, negative = scores[is_positive], scores[~is_positive]
    if not len(positive) or not len(negative):
        return math.nan
    ordered: Any = np.sort(negative)
    ordered = ordered.persist()
    below: Any = np.searchsorted(ordered, positive, side="left")
    not_above: Any = np.searchsorted(ordered, positive, side="right")
    return float((below + not_above).astype(np.float64).mean()) / (2 * len(negative))


def describe(result: dict[str, Any]) -> str:
    facts, heads = fitting.common_facts(result), ["Coefficient"]
    coef = np.atleast_2d(result["coef"])
    if "imputed" in result:
        facts.append(("Gaps filled", f"{result['values_imputed']:,}, by the {result['imputed']}"))
    if result["model"] == "logistic":
        state = "converged" if result["converged"] else "NOT converged"
        facts += [("Steps", f"{result['n_iter']}, {state}"), ("Accuracy", result["score"])]
        heads = [f"Class {fitting.class_name(x)}" for x in result["classes"][-len(coef) :]]
    else:
        facts.append(("R squared", result["score"]))
        heads = heads if len(coef) == 1 else [f"Target {j}" for j in range(len(coef))]
    if "test_rows" in result:
        score = "accuracy" if result["model"] == "logistic" else "R squared"
        facts.append(("Held-out rows", f"{result['test_rows']:,}"))
        facts.append((f"Held-out {score}", result["test_score"]))
    if "test_auc" in result:
        facts.append(("Held-out AUC", result["test_auc"]))
    rows = [("Intercept", *np.atleast_1d(result["intercept"]).tolist())]
    rows += zip(result["columns"], *coef.tolist(), strict=True)
    return f"{table(facts)}\n\n{listing(('Column', *heads), rows)}"
