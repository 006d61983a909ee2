"""`fit --test-size`: rows that the fit does not see, and the model's scores on them."""

from __future__ import annotations

import argparse
import math
from decimal import Decimal
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices

Rows = tuple[mg.Array, mg.Array]


def split(args: argparse.Namespace, x: mg.Array, y: mg.Array) -> tuple[Rows, Rows]:
    """The rows to fit and to test. Masks pick them, so that a large file is not shuffled."""
    count = math.ceil(Decimal(repr(args.test_size)) * len(x))  # in floats, 0.07 * 100 is over 7
    if count >= len(x):
        raise mg.ShapeError(
            f"--test-size {args.test_size:g} leaves none of the {len(x):,} rows to fit; lower it"
        )
    parts = x.parts if x.partition == "rows" else None
    is_held = mg.Context.of(x).permutation(len(x), seed=args.seed or 0, parts=parts) < count
    return mg.compress(~is_held, x, y), mg.compress(is_held, x, y)


def scores(args: argparse.Namespace, model: Any, x: mg.Array, y: mg.Array) -> dict[str, Any]:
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
