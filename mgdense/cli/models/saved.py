"""Loads a model that `--out` saved, and reads the columns that it was fitted on."""

from __future__ import annotations

import argparse
import json
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import mgdense as mg
from mgdense.cli import matrices
from mgdense.cli.files import inputs
from mgdense.estimators import PCA, KMeans, LinearRegression, LogisticRegression, Ridge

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


def load(given: Path) -> Saved:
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


def features(ctx: mg.Context, args: argparse.Namespace, model: Saved) -> mg.Array:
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
