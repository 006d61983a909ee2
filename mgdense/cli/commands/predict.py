"""`mgdense predict`: what a saved model gives for each row of a file."""

from __future__ import annotations

import argparse
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import outputs
from mgdense.cli.models import fitting, saved
from mgdense.cli.report import Steps
from mgdense.estimators import PCA, KMeans, LogisticRegression

Table = dict[str | None, Any]


def run(args: argparse.Namespace) -> dict[str, Any]:
    with fitting.printing_warnings():
        model = saved.load(args.model)
    with outputs.opening(args) as ctx:
        one_type = not mg.output_format(args.out).is_table
        if one_type and (kind := _unlike_floats(model.estimator)):
            raise argparse.ArgumentTypeError(
                f"the model's classes are {kind}, which {args.out} cannot hold; "
                "name a .parquet or .csv file"
            )
        with (steps := Steps(3)).step("open"):
            keys = outputs.checked_keys(ctx, args)
            x = saved.features(ctx, args, model).with_columns(None)
            if keys is not None and len(keys) != len(x):
                raise mg.ShapeError(f"{args.file} gives one vector, which has no keys; drop --keep")
            x = x.persist() if ctx.can_hold(2 * x.nbytes) else x
            matrices.check_unrounded(x, args.file)
        with steps.step("predict"):
            for transformer in model.transformers:
                x = transformer.transform(x)
            table, is_good = _predicted(model.estimator, x, one_type)
            counts = {"rows": len(x), "bad_rows": len(x) - int(is_good.sum())}
        if one_type:
            joined = mg.concatenate([*map(matrices.as_matrix, table.values())], axis=1)
            return outputs.write(joined.with_columns(_names(table)), args, steps) | counts
        if keys is not None and (taken := [x for x in _names(table) if x in keys.columns]):
            raise mg.ShapeError(
                f"--keep names {taken[0]!r}, which is also a column that predict writes; "
                "keep another, or rename it"
            )
        return outputs.write(outputs.key_member(keys) | table, args, steps, nulls=True) | counts


def _unlike_floats(estimator: Any) -> str | None:
    """What the classes are, if float64 cannot hold them."""
    classes = np.asarray(getattr(estimator, "classes_", ()))
    if classes.dtype.kind not in "biuf":
        return "text"
    return "integers above 2**53" if any(float(c) != c for c in classes.tolist()) else None


def _predicted(estimator: Any, x: mg.Array, one_type: bool) -> tuple[Table, mg.Array]:
    """The columns to write, and which rows have a prediction."""
    if isinstance(estimator, KMeans):
        codes = _clusters(estimator, x)
        clusters = np.arange(len(estimator.cluster_centers_))
        return {"cluster": _labels(clusters, codes, one_type)}, codes >= 0
    if isinstance(estimator, LogisticRegression):
        scores = estimator.decision_function(x)
        best = scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(np.int64)
        is_good = matrices.is_finite_row(x) & matrices.is_finite_row(scores)
        codes = _where(is_good, best, -1).persist()
        names = [f"probability_{fitting.class_name(c)}" for c in estimator.classes_.tolist()]
        chances = _where(codes[:, None] >= 0, estimator.predict_proba(x), np.nan)
        prediction = _labels(estimator.classes_, codes, one_type)
        return {"prediction": prediction, None: chances.with_columns(names)}, codes >= 0
    is_pca = isinstance(estimator, PCA)
    values = matrices.as_matrix(estimator.transform(x) if is_pca else estimator.predict(x))
    is_good = (matrices.is_finite_row(x) & matrices.is_finite_row(values)).persist()
    width = values.shape[1]
    names = [f"component_{j + 1}" if is_pca else f"prediction_{j}" for j in range(width)]
    names = ["prediction"] if width == 1 and not is_pca else names
    return {None: _where(is_good[:, None], values, np.nan).with_columns(names)}, is_good


def _clusters(kmeans: KMeans, x: mg.Array) -> mg.Array:
    """-1 for a bad row. A search stores its queries, so a large file goes a block at a time."""
    if not len(x):
        return mg.Context.of(x).zeros(0, dtype=np.int64)
    edges = [*accumulate(x.parts, initial=0)] if x.reads_files else [0, len(x)]
    found = []
    for top, bottom in pairwise(dict.fromkeys(edges)):
        rows = x[top:bottom].persist() if x.reads_files else x
        is_good = matrices.is_finite_row(rows)
        found.append(
            _where(is_good, kmeans.predict(_where(is_good[:, None], rows, 0)), -1).persist()
        )
    return mg.concatenate(found)


def _labels(classes: Any, codes: mg.Array, one_type: bool) -> Any:
    """Each code's class, and a missing value for the code -1."""
    ctx = mg.Context.of(codes)
    if one_type:
        return ctx.asarray(np.append(classes.astype(np.float64), np.nan))[codes]
    # A text file's whole numbers are read as floats.
    is_whole = classes.dtype.kind == "f" and all(c.is_integer() and abs(c) < 2**53 for c in classes)
    values = classes.astype(np.int64) if is_whole else classes
    return ctx.askeys({"class": [*values.tolist(), None]})[codes]


def _where(*operands: Any) -> mg.Array:
    chosen: Any = np.where(*operands)
    return chosen  # type: ignore[no-any-return]


def _names(table: Table) -> list[str]:
    """A matrix is under None, and has its own names."""
    return [own for name, x in table.items() for own in (x.columns if name is None else [name])]
