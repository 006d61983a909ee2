"""`mgdense neighbors`: a row for each query and each of its nearest rows."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli import inputs, outputs
from mgdense.cli.progress import Steps

_OF_ONE_TYPE = (".npy", ".h5", ".hdf5", ".zarr")


def run(args: argparse.Namespace) -> dict[str, Any]:
    inputs.check_exist(*filter(None, [args.queries]))
    with outputs.rewriting(args, steps := Steps(3), widen=False) as given:
        x, ctx = inputs.as_matrix(given), mg.Context.of(given)
        queries = None if args.queries is None else _queries(ctx, args, x)
        files = {args.file: x} | ({} if queries is None else {args.queries: queries})
        with steps.step("search"), inputs.naming_bad_values(files):
            distances, indices = mg.neighbors(x, queries, k=args.k, metric=args.metric)
        found = {
            "query": ctx.arange(indices.size) // args.k,
            "neighbor": indices.ravel(),
            "distance": distances.ravel(),
        }
        table: Any = found
        if args.out.suffix.lower() in _OF_ONE_TYPE:
            table = np.stack([x.astype(np.float64) for x in found.values()], axis=1)
            table = table.with_columns(list(found))
        return {**outputs.written(table, args, steps), "queries": len(indices), "k": args.k}


def _queries(ctx: mg.Context, args: argparse.Namespace, x: mg.Array) -> mg.Array:
    """With the columns of `x`, by name if both have names."""
    with inputs.options_in("--queries-options"):
        queries = inputs.read(ctx, args.queries, args.second, widen=False)
    if queries.ndim == 1:
        return queries[:, None] if x.shape[1] == 1 else queries[None]
    if not (x.columns and queries.columns) or x.columns == queries.columns:
        return queries
    if missing := [name for name in x.columns if name not in queries.columns]:
        raise mg.InvalidDataError(
            f"{args.queries} has no column {missing[0]!r}, which {args.file} has; rename it, or "
            "leave it out with --exclude"
        )
    return queries[list(x.columns)]


describe = outputs.describe_written
