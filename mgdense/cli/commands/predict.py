"""`mgdense predict`: what a saved model gives for each row of a file."""

from __future__ import annotations

import argparse
import json
import pickle
import re
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import inputs, outputs
from mgdense.cli.models import fitting
from mgdense.cli.report import Steps
from mgdense.estimators import PCA, KMeans, LinearRegression, LogisticRegression, Ridge

Table = dict[str | None, Any]

_COMMANDS = {
    LogisticRegression: "fit",
    LinearRegression: "fit",
    Ridge: "fit",
    PCA: "pca",
    KMeans: "kmeans",
}
_LIST_INDEX = re.compile(r"\[\d+\]$")
_WHY_NEEDED = "the model takes; add it or rename one"


class Saved(NamedTuple):
    transformers: list[Any]
    estimator: Any
    width: int
    names: tuple[str, ...] | None
    are_numbers: bool
    """Whether the names may only be the numbers of columns that had none."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    with fitting.printing_warnings():
        model = _load(args.model)
    with outputs.opening(args) as ctx:
        one_type = not mg.output_format(args.out).is_table
        if one_type and (kind := _unlike_floats(model.estimator)):
            raise argparse.ArgumentTypeError(
                f"the model's classes are {kind}, which {args.out} cannot hold; "
                "name a .parquet or .csv file"
            )
        with (steps := Steps(3)).step("open"):
            keys = outputs.checked_keys(ctx, args)
            x = _features(ctx, args, model).with_columns(None)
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


def _load(given: Path) -> Saved:
    path = given / "model.pkl" if given.is_dir() else given
    content = path.read_bytes()
    advice = "name a folder from --out of fit, pca or kmeans"
    try:
        model = pickle.loads(content)
    except Exception as error:  # a pickle can fail in any way
        raise mg.InvalidDataError(f"{path} cannot be loaded ({error!r}); {advice}") from None
    *transformers, last = [step for _, step in getattr(model, "steps", [("", model)])]
    if type(last) not in _COMMANDS or not hasattr(last, "n_features_in_"):
        raise mg.InvalidDataError(
            f"{path} holds a {type(last).__name__}, not a fitted model that predicts; {advice}"
        )
    if (names := getattr(model, "feature_names_in_", None)) is not None:
        return Saved(transformers, last, model.n_features_in_, tuple(names), False)
    # Names that are all numbers, such as years, are only in the report.
    report = path.with_name(f"{_COMMANDS[type(last)]}.json")
    if path.name == "model.pkl" and report.exists():
        try:
            names = tuple(json.loads(report.read_bytes())["columns"])
        except (ValueError, KeyError, TypeError) as error:
            raise mg.InvalidDataError(f"{report} is damaged ({error!r}); fit again") from None
    return Saved(transformers, last, model.n_features_in_, names, True)


def _features(ctx: mg.Context, args: argparse.Namespace, model: Saved) -> mg.Array:
    """Reads them by name, or by position where the model or the file has no names."""
    if model.names and not args.columns and (named := _by_name(ctx, args, model)) is not None:
        return named
    # A kept column that is listed too is both a key and a feature.
    listed = set(inputs.listed(args.columns) or ()) & set(inputs.listed(args.keep) or ())
    unwanted = [name for name in inputs.unwanted(args) or () if name not in listed]
    x = inputs.read(ctx, args.file, args, exclude=unwanted or None)
    x = x if x.ndim == 2 else x[:, None] if model.width == 1 else x[None]
    if x.columns and model.names:
        is_numbered = all(name.isdecimal() for name in x.columns)
        if not model.are_numbers or is_numbered or {*model.names} <= {*x.columns}:
            return matrices.by_name(x, model.names, args.file, _WHY_NEEDED)
    if x.shape[1] != model.width:
        raise mg.ShapeError(
            f"{args.file} gives {x.shape[1]} columns and the model takes {model.width}, and with "
            "no names to match, they go by position; pick them with --columns or --exclude"
        )
    return x


def _by_name(ctx: mg.Context, args: argparse.Namespace, model: Saved) -> mg.Array | None:
    """Reads no other column, since those may hold anything. None if names do not settle it."""
    assert model.names
    names, schema = [*dict.fromkeys(model.names)], inputs.schema(ctx, args)
    lists = [*dict.fromkeys(_LIST_INDEX.sub("", name) for name in names)]
    for wanted in (names, lists):
        if {*wanted} <= {*schema.columns} and (schema.is_named or not model.are_numbers):
            x = inputs.read(ctx, args.file, args, columns=wanted, exclude=None)
            return matrices.by_name(x, model.names, args.file, _WHY_NEEDED) if x.columns else None
    try:
        schema.select(lists if schema.is_named and not model.are_numbers else [])
    except mg.InvalidDataError as error:
        error.add_note("The model takes that column; add it")
        raise
    return None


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
